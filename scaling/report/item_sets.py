"""Splits each task's scores into comparable sets: those of the same items, evaluated with the same protocol."""

import pandas as pd

_ITEMS, _PROTOCOL = ["split", "items", "items_id"], ["dtype", "protocol_id"]


def _ranks(rows: pd.DataFrame, keys: list[str]) -> pd.Series:
    """0 for the group that scores the most items in all, 1 for the next, and so on."""
    groups = rows.groupby(keys, dropna=False, sort=False).ngroup()
    sizes = rows["items"].fillna(1).groupby(groups).sum()
    return groups.map(sizes.rank(method="first", ascending=False).astype(int) - 1)


def _name(task: str, rows: pd.DataFrame, own: pd.DataFrame) -> str:
    """With what sets `own` apart from the task's other `rows`."""
    first, words = own.iloc[0], []
    if len(sets := rows[_ITEMS].drop_duplicates()) > 1:
        words += [first["split"], f"{first['items']:.0f} items" if first["items"] > 0 else ""]
        is_alike = ((sets["split"] == first["split"]) & (sets["items"] == first["items"])).sum() > 1
        words += [first["items_id"][:6] or "unknown items"] * int(is_alike)
    if first["protocol_rank"]:
        words += [first["dtype"]] * (rows["dtype"].nunique() > 1) + [f"protocol {first['protocol_rank'] + 1}"]
    return f"{task} ({', '.join(filter(None, words))})" if any(words) else task


def by_item_set(frame: pd.DataFrame) -> pd.DataFrame:
    """Each set gets its own task name, such as `sst2 (test, 200 items)`. `is_fullest` marks each task's main one."""
    frame = frame.assign(is_fullest=True)
    for task, rows in frame.groupby("task", sort=False):
        if len(rows[_ITEMS + _PROTOCOL].drop_duplicates()) == 1:
            continue
        # Each setting has a protocol of its own, so only those of one setting can conflict.
        settings = rows.groupby([*_ITEMS, "setting", "shots"], dropna=False, sort=False)
        rows = rows.assign(
            item_rank=_ranks(rows, _ITEMS), protocol_rank=pd.concat(_ranks(own, _PROTOCOL) for _, own in settings)
        )
        for ranks, own in rows.groupby(["item_rank", "protocol_rank"]):
            frame.loc[own.index, ["task", "is_fullest"]] = _name(str(task), rows, own), ranks == (0, 0)
    return frame
