"""A small ticket export, and a run that is trained on it with an SLA."""

from ppm_lightning.logs.demo_tickets import simulate_tickets

SLA = """
until: [Resolve]
within: {by: Priority, values: {high: 9h, normal: 27h, low: 63h}}
working_hours: Mon-Fri 08:00-17:00
pause_after: [Request info]
"""


def get_ticket_run(ppm, get_shared_directory):
    """Return the paths of the export and of the run, which no test may change."""

    def fill(directory):
        simulate_tickets(300).to_csv(directory / "tickets.csv", index=False)
        (directory / "sla.yaml").write_text(SLA)
        options = [f"--data.path={directory}/tickets.csv", f"--sla={directory}/sla.yaml", "--data.batch_size=64"]
        ppm.fit(directory, *options, "--data.timezone=Europe/Berlin", "--refit=false", epochs=4)

    directory = get_shared_directory("tickets", fill)
    return directory / "tickets.csv", directory / "lightning_logs" / "version_0"
