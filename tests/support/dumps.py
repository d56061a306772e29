"""Flight Recorder dumps made by hand."""


def entry(name, seq, state="completed", group="0", given=(4,), taken=None, message=0):
    """Return the entry for one call. `given` and `taken` are its input and output shapes."""
    return {
        "profiling_name": f"nccl:{name}",
        "process_group": (group, "default_pg" if group == "0" else f"mesh_{group}"),
        "collective_seq_id": seq,
        "p2p_seq_id": message,
        "input_sizes": [list(given)],
        "output_sizes": [list(taken or given)],
        "input_dtypes": ["Float"],
        "output_dtypes": ["Float"],
        "state": state,
    }


def dump(entries, size=4, first=0, **groups):
    """Return one rank's dump. Each further keyword names a group and lists its ranks."""
    config = {
        name: {"ranks": str(ranks)} for name, ranks in {"0": [*range(size)], **groups}.items()
    }
    numbered = [{**one, "record_id": number} for number, one in enumerate(entries, first)]
    return {"version": "2.10", "pg_config": config, "entries": numbered}


DONE, OPEN = entry("all_reduce", 1), entry("all_reduce", 2, "scheduled")
