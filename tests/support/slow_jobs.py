"""Training scripts in which some ranks are slow."""


def lagging(late, work_s=0.05):
    """Return an endless loop that loses 0.3 s in each step where the expression `late` is true."""
    return f"""\
        for step in range(99999):
            time.sleep({work_s})
            if {late}:
                time.sleep(0.3)  # here
            train(1)
        """
