"""A user's folder on the day after a night, for tests of refreshes. The log is synthetic."""

import shutil

import numpy as np
import pandas as pd
from campaigns import campaign_log, campaign_project
from project import Project

NIGHT, TODAY = "2024-03-03", "2024-03-04"
ADS, LOG = campaign_log(days=4)
MIDNIGHT = pd.Timestamp(TODAY, tz="UTC")


def at(hour):
    return MIDNIGHT + pd.Timedelta(hours=hour)


def between(start, end):
    return LOG[(LOG.ts >= at(start)) & (LOG.ts < at(end))].sort_values("ts")


def vectors(rows):
    return np.stack(rows.embedding)


def shown(ad, rows, clicks, hour=1):
    times = at(hour) + pd.to_timedelta(np.arange(rows), "s")
    return pd.DataFrame({"ad": ad, "ts": times, "slot": 1, "click": np.diff(np.arange(rows + 1) * clicks // rows)})


class Day(Project):
    @classmethod
    def after_a_night(cls, folder):
        given = campaign_project(folder, ADS, LOG[LOG.ts < MIDNIGHT]).given
        day = cls(folder, given, impressions={"path": "logs"})
        day.write("logs/history.parquet", (day.folder / "log.parquet").read_bytes())
        day.run(NIGHT)
        return day

    def copy(self, folder, **changes):
        return Day(shutil.copytree(self.folder, folder), self.given, **changes)

    def drop(self, name, rows):
        (path := self.folder / "logs" / name).parent.mkdir(exist_ok=True)
        rows.to_csv(path, index=False)
        return path

    def list_ads(self, **columns):
        ads = pd.concat([pd.read_parquet(self.folder / "ads.parquet"), pd.DataFrame(columns)])
        ads.to_parquet(self.folder / "ads.parquet", coerce_timestamps="us")

    def refresh(self, hour, *flags):
        self.output = self.gme("refresh", "--as-of", at(hour).isoformat(), *flags)
        return self.current()

    def counted(self):
        """By ad, the impressions that `current` has more than the night."""
        night = pd.Series(dict(self.rows("ad_split", NIGHT, "ad_id", "impressions")))
        more = self.current().impressions.sub(night, fill_value=0)
        return more[more != 0].to_dict()
