"""Public holidays and working days by country, from the holidays library."""

from datetime import date
from functools import lru_cache

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ppm_lightning.errors import UserError


def find_working_days(country: str, dates: ArrayLike) -> np.ndarray:
    """Return whether each date is a working day in `country`, such as "NL" or "DE-BY".

    A timestamp counts with its local date, and NaT gives False.
    """
    code, region = parse_country(country)
    index = pd.DatetimeIndex(dates)
    years, days_of_year = index.year.to_numpy(), index.day_of_year.to_numpy()
    is_working = np.zeros(len(index), bool)
    for year in np.unique(years[index.notna()]):
        rows = years == year
        is_working[rows] = _build_year_mask(code, region, int(year))[days_of_year[rows].astype(int) - 1]
    return is_working


def find_holidays(country: str, monday: pd.Timestamp, week_count: int) -> np.ndarray:
    """Return for each day of `week_count` weeks from `monday` whether it is a holiday on a usual working weekday."""
    is_working = find_working_days(country, pd.date_range(monday, periods=7 * week_count)).reshape(-1, 7)
    return (~is_working & (is_working.mean(0) > 0.5)).ravel()


def list_holidays(country: str, years: range) -> list[date]:
    import holidays

    code, region = parse_country(country)
    return list(holidays.country_holidays(code, subdiv=region, years=years))


@lru_cache
def parse_country(country: str) -> tuple[str, str | None]:
    """Return the country code and the subdivision as the library spells them."""
    import holidays  # Only `calendar` needs it.

    code, _, region = country.strip().upper().partition("-")
    if (subdivisions := holidays.list_supported_countries().get(code)) is None:
        raise UserError(f"`calendar` takes a country's ISO code, such as NL, or DE-BY for a region; got {country!r}.")
    spellings = {name.upper(): name for name in subdivisions}
    if region and region not in spellings:
        raise UserError(
            f"`calendar` has an unknown region in {country!r}. "
            f"The regions of {code} are: {', '.join(subdivisions) or 'none'}."
        )
    return code, spellings.get(region)


@lru_cache(1024)
def _build_year_mask(code: str, region: str | None, year: int) -> np.ndarray:
    import holidays

    # A weekend day can become a working day in exchange for a holiday of the adjacent year.
    calendar = holidays.country_holidays(code, subdiv=region, years=range(year - 1, year + 2))
    return np.array([calendar.is_working_day(day) for day in pd.date_range(f"{year}-01-01", f"{year}-12-31").date])
