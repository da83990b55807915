"""The speed baseline: the published multi-task recipe in plain PyTorch.

It has one row per prefix, left-padded to the longest case, batches of 32, equal task weights and Adam.
It is a fixed reference: do not tune it. Prints one JSON object.
"""

import argparse
import copy
import json
import time

import numpy as np
import pandas as pd
import torch
from converted_log import TEST, TRAIN, VALIDATION, read_split_events
from torch import nn
from torch.nn import functional as F

BATCH_SIZE, WIDTH, DROPOUT = 32, 128, 0.1


class Prefixes:
    """Every prefix of length 1..n-1. `rows` has the indexes of the training, validation and test prefixes."""

    def __init__(self, path):
        events = read_split_events(path)
        partition, timestamps = events["partition"].to_numpy(), events["timestamp"].dt
        times = np.log1p(np.c_[events["elapsed"], events["gap"]])
        times = (times - times[partition == TRAIN].mean(0)) / (times[partition == TRAIN].std(0) + 1e-7)
        codes = np.c_[pd.factorize(events["activity"])[0], pd.factorize(events["resource"])[0], timestamps.day_of_week]
        self.codes = F.pad(torch.tensor(codes + 1), (0, 0, 0, 1))  # The extra last row is the padding.
        self.numbers = F.pad(torch.tensor(np.c_[times, timestamps.hour / 23], dtype=torch.float32), (0, 0, 0, 1))
        self.position = torch.tensor(events["position"].to_numpy())
        self.activity = self.codes[1:, 0]
        targets = np.c_[events["gap"].shift(-1, fill_value=0), events["remaining_time"]]
        self.days = torch.tensor(targets, dtype=torch.float32)
        has_next = events["case"].duplicated(keep="last").to_numpy()
        self.rows = [torch.tensor(np.flatnonzero(has_next & (partition == p))) for p in (TRAIN, VALIDATION, TEST)]
        self.length = int(self.position.max()) + 1

    def gather_inputs(self, rows):
        lags = torch.arange(self.length - 1, -1, -1)
        index = torch.where(lags <= self.position[rows, None], rows[:, None] - lags, -1)
        return self.codes[index], self.numbers[index]


class Network(nn.Module):
    def __init__(self, backbone, data):
        super().__init__()
        sizes = (data.codes.amax(0) + 1).tolist()
        dims = (61, 61, 3) if backbone == "Transformer" else (16, 8, 3)
        self.backbone = backbone
        self.embeddings = nn.ModuleList(nn.Embedding(n, d, padding_idx=0) for n, d in zip(sizes, dims, strict=True))
        width = sum(dims) + 3
        if backbone == "LSTM":
            self.encoder = nn.LSTM(width, WIDTH, 2, batch_first=True, dropout=DROPOUT)
        elif backbone == "CNN":
            blocks = [
                nn.Sequential(
                    nn.Conv1d(n, 64, 3, padding=1), nn.ReLU(), nn.MaxPool1d(2, ceil_mode=True), nn.Dropout(DROPOUT)
                )
                for n in (width, 64, 64)
            ]
            self.encoder = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(64 * -(-data.length // 8), WIDTH), nn.ReLU())
        else:
            self.positions = nn.Parameter(0.02 * torch.randn(data.length, WIDTH))
            layer = nn.TransformerEncoderLayer(WIDTH, 8, 4 * WIDTH, DROPOUT, batch_first=True)
            self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.activity, self.days = nn.Linear(WIDTH, sizes[0]), nn.Linear(WIDTH, 2)

    def forward(self, codes, numbers):
        x = torch.cat([e(codes[..., i]) for i, e in enumerate(self.embeddings)] + [numbers], -1)
        if self.backbone == "LSTM":
            state = self.encoder(x)[0][:, -1]
        elif self.backbone == "CNN":
            state = self.encoder(x.transpose(1, 2))
        else:
            state = self.encoder(x + self.positions).mean(1)
        return self.activity(state), torch.expm1(self.days(state).clamp(max=9))


def train_step(network, optimizer, data, rows):
    logits, days = network(*data.gather_inputs(rows))
    optimizer.zero_grad()
    (F.cross_entropy(logits, data.activity[rows]) + (days - data.days[rows]).abs().mean(0).sum()).backward()
    optimizer.step()


@torch.no_grad()
def compute_scores(network, data, rows):
    network.eval()
    logits, days = (
        torch.cat(out) for out in zip(*(network(*data.gather_inputs(r)) for r in rows.split(256)), strict=True)
    )
    network.train()
    next_time, remaining_time = (days.clamp(min=0) - data.days[rows]).abs().mean(0).tolist()
    return {
        "loss": F.cross_entropy(logits, data.activity[rows]).item() + next_time + remaining_time,
        "accuracy": (logits.argmax(1) == data.activity[rows]).float().mean().item(),
        "next_time_mae_days": next_time,
        "remaining_time_mae_days": remaining_time,
    }


def time_epoch(network, optimizer, data):
    """Extrapolate an epoch's time from four seconds of steps, which all have the same shape."""
    train = data.rows[TRAIN]
    for _ in range(3):
        train_step(network, optimizer, data, train[:BATCH_SIZE])
    step_count, start_time = 0, time.perf_counter()
    while time.perf_counter() - start_time < 4:
        train_step(network, optimizer, data, train[torch.randint(len(train), (BATCH_SIZE,))])
        step_count += 1
    rate = step_count * BATCH_SIZE / (time.perf_counter() - start_time)
    return {"train_prefixes": len(train), "prefixes_per_second": rate, "epoch_seconds": len(train) / rate}


def fit_and_test(network, optimizer, data):
    train, validation, test = data.rows
    start_time, best_loss, best_epoch, best_state = time.perf_counter(), float("inf"), 0, network.state_dict()
    for epoch in range(200):
        for rows in train[torch.randperm(len(train))].split(BATCH_SIZE):
            train_step(network, optimizer, data, rows)
        if (loss := compute_scores(network, data, validation)["loss"]) < best_loss:
            best_loss, best_epoch, best_state = loss, epoch, copy.deepcopy(network.state_dict())
        elif epoch - best_epoch >= 10:
            break
    seconds = time.perf_counter() - start_time
    network.load_state_dict(best_state)
    return {"epochs": epoch + 1, "fit_seconds": seconds, **compute_scores(network, data, test)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", help="a CSV file from `ppm convert`")
    parser.add_argument("--backbone", choices=["LSTM", "CNN", "Transformer"], default="LSTM")
    parser.add_argument("--to-end", action="store_true", help="train until early stopping, and score the test cases")
    parser.add_argument("--seed", type=int, default=42)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    data = Prefixes(args.log)
    network = Network(args.backbone, data)
    measure = fit_and_test if args.to_end else time_epoch
    print(json.dumps(measure(network, torch.optim.Adam(network.parameters(), 1e-3), data)))


if __name__ == "__main__":
    main()
