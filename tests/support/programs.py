"""Small programs whose output and exit status must be the same with and without the prefix."""

# Each is run as a script of its own, and imports no framework.
PLAIN = {
    "arguments": "import sys; print(sys.argv, sys.orig_argv[1:], sys.flags, sys.warnoptions)",
    "search_path": "import sys; print(sys.path)",
    "stdin": "import sys; print(repr(sys.stdin.readline()), sys.stdin.isatty())",
    "limits": """
        import os, resource
        names = [name for name in dir(resource) if name.startswith("RLIMIT_")]
        print([resource.getrlimit(getattr(resource, name)) for name in names])
        print(os.umask(0), os.nice(0), os.sched_getaffinity(0), os.getpgrp() == os.getsid(0))
    """,
    "signals": """
        import signal
        print(signal.pthread_sigmask(signal.SIG_BLOCK, []), signal.sigpending())
        print([signal.getsignal(number) for number in sorted(signal.valid_signals())])
        print(signal.set_wakeup_fd(-1), signal.getitimer(signal.ITIMER_REAL))
    """,
    "awaited_signal": """
        import os, signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        os.kill(os.getpid(), signal.SIGUSR1)
        print(signal.sigwait([signal.SIGUSR1]))
    """,
    "inherited_descriptors": "import os; os.system('ls /proc/self/fd')",
    "raises_in_a_child": """
        import multiprocessing
        child = multiprocessing.get_context("fork").Process(target=lambda: 1 / 0)
        child.start(), child.join(), print(child.exitcode)
    """,
    "children": "import os; os.wait()",
    "interpreter": """
        import gc, sys, threading, warnings
        print(sys.gettrace(), sys.getprofile(), sys.getswitchinterval(), sys.getrecursionlimit())
        print(gc.isenabled(), gc.get_threshold(), warnings.filters)
        print(sys.excepthook is sys.__excepthook__, sys.unraisablehook is sys.__unraisablehook__)
        print(sys.breakpointhook is sys.__breakpointhook__)
        print(threading.excepthook is threading.__excepthook__, threading.active_count())
    """,
    "hooked_functions": """
        import copy, inspect, os, pickle, sys, tqdm
        for function in (sys.exit, os._exit, tqdm.tqdm.update, tqdm.tqdm.__iter__):
            print(function.__name__, function.__doc__[:9], copy.deepcopy(function) is function)
            print(pickle.loads(pickle.dumps(function)) is function)
        print(sys.exit, os._exit, inspect.signature(tqdm.tqdm.__init__))
    """,
    "faulthandler_if_off": """
        import faulthandler, os, resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        print(faulthandler.is_enabled())
        with open("fault", "w") as file:
            faulthandler.is_enabled() or faulthandler.enable(file)
            print(faulthandler.is_enabled(), flush=True)
            if not os.fork():
                os.abort()
        print(os.wait()[1], open("fault").readline(), faulthandler.disable())
    """,
    "default_path": """
        import os, subprocess, sys
        os.environ.setdefault("PYTHONPATH", "lib")
        sys.exit(subprocess.call([sys.executable, "-c", "import library"]))
    """,
    "raises": "raise KeyError('lost')",
    "raises_in_a_bar": """
        import tqdm
        for _ in tqdm.tqdm((1 / n for n in (1, 0)), disable=True):
            pass
    """,
    "raises_in_a_thread": """
        import threading
        threading.Thread(target=lambda: 1 / 0, name="worker").start()
    """,
    "starts_a_thread_inside_an_import": """
        import sys, threading
        class Finder:
            def find_spec(self, name, *rest):
                threading.Thread(target=len, args=(name,)).start()
        sys.meta_path.append(Finder())
        import absent
    """,
    "resizes_a_threads_array": """
        import numpy, threading
        array = numpy.zeros(4)
        thread = threading.Thread(target=len, args=(array,))
        thread.start(), thread.join(), array.resize(8)
        print(array)
    """,
    "exits_with_text": "import atexit, sys; atexit.register(print, 'last'); sys.exit('why')",
    "exits_wrongly": "import os; os._exit('text')",
    "interrupted": "raise KeyboardInterrupt",
    "replaces_itself": "import os; os.execvp('sh', ['sh', '-c', 'exit 9'])",
}

# Each is a bash script in which $PREFIX comes before the job. It runs in a session of its own.
SHELL = {
    "ctrl-c ends a loop": """
        for run in 1 2; do
            $PREFIX sh -c 'echo run; kill -INT 0; sleep 9'
        done
    """,
    "only the job may dump core": """
        ulimit -c hard
        start='import os, sys; os.spawnvp(os.P_NOWAIT, sys.argv[1], sys.argv[1:])'
        python -c "$start; print(os.wait()[1])" $PREFIX sh -c 'ulimit -c 0; kill -SEGV $$'
    """,
    "signals to the command's pid": """
        mkfifo ready
        $PREFIX python -c 'if True:
            import signal
            awaited = [signal.SIGRTMIN + 1, signal.SIGPWR, signal.SIGABRT, signal.SIGPIPE]
            signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
            open("ready", "w").close()
            print(sorted(signal.sigwait(awaited) for _ in awaited))' &
        cat ready
        for name in RTMIN+1 PWR ABRT PIPE; do kill -s $name $!; done
        wait $!
    """,
    "what a job inherits": """
        trap '' HUP; umask 027; ulimit -Sn 200; exec 7</dev/null
        echo input | $PREFIX sh -c 'umask; ulimit -n; cat; ls /proc/self/fd; kill -HUP $$; exit 3'
    """,
    "a deleted working folder": """
        mkdir gone; cd gone; rmdir ../gone
        $PREFIX python -c 'print("ran")' 2>&1
    """,
    "modules with the names of hangwatch's own": """
        mkdir own
        for name in click msgspec zmq psutil logging random signal socket json; do
            echo "print('own $name')" | tee $name.py > own/$name.py
        done
        PYTHONPATH=own PYTHONWARNINGS=error $PREFIX python -c 'import click, random' 2>&1
    """,
    "a default for PYTHONPATH": """
        mkdir lib; echo 'print("found")' > lib/library.py
        for shell in sh bash; do
            $PREFIX $shell -c 'export PYTHONPATH=${PYTHONPATH:-lib}; python -c "import library"'
        done
    """,
}

# This compiles a function around each hook. It prints what Dynamo made of it, and any warning.
COMPILED = """\
import concurrent.futures, io, os, sys, threading, traceback, warnings
import torch, torch.distributed as dist, tqdm
import hangwatch

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
loader = torch.utils.data.DataLoader(torch.ones(64, 2))
batches, bar, saved = iter(loader), tqdm.tqdm(disable=True), io.BytesIO()
torch.save(torch.ones(1), saved)

def batch(x):
    return x + next(batches)
def epoch(x):
    for each in loader:
        return x + each
def backward(x):
    model(x).sum().backward()
def gradient(x):
    return torch.func.grad(lambda y: y.sin().sum())(x)
def optimize(x):
    optimizer.step()
def restore(x):
    saved.seek(0)
    return x + torch.load(saved)
def evaluate(x):
    return model.eval()(x)
def reduce(x):
    dist.all_reduce(x)
def group(x):
    dist.destroy_process_group(dist.new_group())
def update(x):
    bar.update()
def iterate(x):
    for n in tqdm.tqdm(range(2), disable=True):
        x = x + n
    return x
def step(x):
    hangwatch.step()
def phase(x):
    with hangwatch.phase("eval"):
        return x + 1
def leave(x):
    try:
        sys.exit(3)
    except SystemExit:
        return x + 1
def overflow(x):
    try:
        raise torch.cuda.OutOfMemoryError("no room")
    except RuntimeError:
        traceback.print_exc(file=io.StringIO())
def thread(x):
    os.environ.setdefault("SEEN", "1")
    threading.Thread(target=x.sin).start()
    concurrent.futures.Future().set_exception(KeyError(x))

for body in (batch, epoch, backward, gradient, optimize, restore, evaluate, reduce, group, update,
             iterate, step, phase, leave, overflow, thread):
    for fullgraph in (False, True):
        torch._dynamo.reset()
        graphs = []
        def backend(graph, inputs):
            graphs.append(len(graph.graph.nodes))
            return graph
        @torch.compile(backend=backend, fullgraph=fullgraph)
        def compiled(x):
            body(x.sin())
            return x.cos()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                outcome = [compiled(torch.ones(2)).sum().item() for _ in range(2)]
            except Exception as error:
                outcome = type(error).__name__
        said = {str(warning.message)[:80] for warning in caught}
        print(body.__name__, fullgraph, outcome, graphs, sorted(said))
dist.destroy_process_group()
"""
