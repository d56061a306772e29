"""Training scripts in which some ranks are slow."""


def lagging(late, work_s=0.05):
    return f"""\
        for step in range(99999):
            time.sleep({work_s})
            if {late}:
                time.sleep(0.3)  # here
            train(1)
        """
