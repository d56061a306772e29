/* The native half of the stand-in, built as libcuda.so.1: the GPU, NCCL's proxy thread and torch's
 * watchdog. They run on threads that Python does not know, and need no GIL, like the real ones.
 *
 * The GPU is a set of streams of very small operations on 64-bit words. A word that is mapped from
 * a file is shared with other ranks, and stands for the network.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

#include "driver.h"

#define STREAMS 1024
#define MS 1000000L

struct operation {
    int kind;
    word *at;
    long value, began;
    struct operation *next;
};

static struct stream {
    word done, pushed;
    struct operation *first, *last;
} streams[STREAMS];

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t pushed = PTHREAD_COND_INITIALIZER, posted = PTHREAD_COND_INITIALIZER;
static int running, streams_used, link_socket = -1;
static word transfers, faulted, aborted;

static long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000 * MS + time.tv_nsec;
}

static void start_thread(void *(*body)(void *), void *argument) {
    pthread_t thread;
    if (pthread_create(&thread, NULL, body, argument))
        abort();
    pthread_detach(thread);
}

/* Spin for a moment. The thread stays runnable and takes all of an idle core, but it gives way to
 * any other, so that tests can share a small machine. */
static void spin_briefly(void) {
    for (volatile int turn = 0; turn < 4000; turn++)
        ;
    sched_yield();
}

/* The link is silent once the test has put something else in the place of its socket. */
static int link_is_up(void) {
    int family = 0;
    socklen_t size = sizeof family;
    getsockopt(link_socket, SOL_SOCKET, SO_DOMAIN, &family, &size);
    return family == AF_INET;
}

/* Try an operation, and return whether it is over. */
static int attempt(struct operation *operation) {
    switch (operation->kind) {
    case DELAY:
        operation->began = operation->began ? operation->began : now();
        return now() - operation->began >= operation->value;
    case AWAIT:
        return *operation->at >= operation->value;
    case STAMP:
        *operation->at = now();
        return 1;
    case TELL:
        if (!link_is_up())
            return aborted;
        *operation->at = operation->value;
        return 1;
    case HEAR:
        return aborted || *operation->at >= operation->value;
    case FINISH:
        transfers--;
        return 1;
    default:
        faulted = 1;
        return 0;
    }
}

static void *run_gpu(void *unused) {
    long pause_ns = 0;
    pthread_mutex_lock(&lock);
    for (;;) {
        int moved = 0, waiting = 0;
        for (struct stream *stream = streams; stream < streams + streams_used; stream++) {
            while (stream->first && !faulted && attempt(stream->first)) {
                struct operation *over = stream->first;
                stream->first = over->next;
                free(over);
                stream->done++;
                moved = 1;
            }
            waiting |= stream->first != NULL;
        }
        /* A real GPU takes no CPU time, so look less and less often. */
        pause_ns = moved ? 0 : pause_ns < 4 * MS ? pause_ns + MS / 10 : pause_ns;
        if (!waiting) {
            pthread_cond_wait(&pushed, &lock);
        } else if (!moved) {
            long until = now() + pause_ns;
            struct timespec time = {until / (1000 * MS), until % (1000 * MS)};
            pthread_cond_clockwait(&pushed, &lock, CLOCK_MONOTONIC, &time);
        }
    }
    return unused;
}

static void *run_proxy(void *unused) {
    const char *named = getenv("NCCL_SET_THREAD_NAME");
    if (named && atoi(named) == 1)
        prctl(PR_SET_NAME, "NCCL Progress 0");
    setpriority(PRIO_PROCESS, gettid(), 19);
    for (;;) {
        while (transfers)
            spin_briefly();
        /* This thread may get no CPU for long, so it must not hold the GPU's lock. */
        static pthread_mutex_t own = PTHREAD_MUTEX_INITIALIZER;
        long until = now() + 200 * MS;
        struct timespec time = {until / (1000 * MS), until % (1000 * MS)};
        pthread_mutex_lock(&own);
        pthread_cond_clockwait(&posted, &own, CLOCK_MONOTONIC, &time);
        pthread_mutex_unlock(&own);
    }
    return unused;
}

/* A forked child has none of the threads, and must not wait for what its parent has launched. */
static void forget_gpu(void) {
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    pushed = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    for (struct stream *stream = streams; stream < streams + streams_used; stream++)
        stream->first = NULL, stream->done = stream->pushed;
    running = transfers = 0;
}

long push(int number, int kind, word *at, long value) {
    struct stream *stream = &streams[number];
    struct operation *operation = malloc(sizeof *operation);
    *operation = (struct operation){kind, at, value};
    pthread_mutex_lock(&lock);
    if (!running++) {
        pthread_atfork(NULL, NULL, forget_gpu);
        start_thread(run_gpu, NULL);
    }
    running = 1;
    streams_used = number < streams_used ? streams_used : number + 1;
    *(stream->first ? &stream->last->next : &stream->first) = operation;
    stream->last = operation;
    long count = ++stream->pushed;
    if (kind == FINISH && !transfers++)
        pthread_cond_signal(&posted);
    pthread_mutex_unlock(&lock);
    pthread_cond_signal(&pushed);
    return count;
}

/* Return a stream's counts of the operations that it has done and that it was given. */
word *stream_counts(int number) { return &streams[number].done; }

int cuStreamSynchronize(word *at, long value) {
    while (*at < value && !faulted)
        spin_briefly();
    return faulted;
}

void open_link(void) {
    if (link_socket < 0) {
        link_socket = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
        start_thread(run_proxy, NULL);
    }
}

word *shared_words(const char *path) {
    int file = open(path, O_RDWR | O_CREAT, 0600);
    if (file < 0 || ftruncate(file, 4096))
        abort();
    word *words = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    return words;
}

/* native.py repeats the first fields of these two. */
struct work {
    word number, timeout_ns, started_ns, ended_ns, retired, created_ns;
    struct work *next;
};

struct watchdog {
    word enqueued, started, completed, rank, dump_wait_ms, aborts_communicators, stopped;
    struct work *first;
    pthread_mutex_t lock;
};

static void throw(struct watchdog *dog, const char *error) {
    fprintf(stderr, "[rank%ld]: Process group watchdog thread terminated with exception: %s\n",
            dog->rank, error);
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    abort();
}

/* A process joins its watchdog as it exits, so a rank whose call was freed cannot get away. */
static void await_abort(void) {
    for (;;)
        pause();
}

static void time_out(struct watchdog *dog, struct work *work) {
    atexit(await_abort);
    fprintf(stderr,
            "[rank%ld]: Watchdog caught collective operation timeout: WorkNCCL(SeqNum=%ld, "
            "Timeout(ms)=%ld)\n",
            dog->rank, work->number, work->timeout_ns / MS);
    for (long until = now() + 4 * dog->dump_wait_ms * MS; now() < until;)
        usleep(10000);
    if (dog->aborts_communicators) {
        aborted = 1;
        usleep(300000);
    }
    throw(dog, "Watchdog caught collective operation timeout");
}

static void *run_watchdog(void *argument) {
    struct watchdog *dog = argument;
    prctl(PR_SET_NAME, "pt_nccl_watchdg");
    while (!dog->stopped) {
        usleep(100000);
        pthread_mutex_lock(&dog->lock);
        for (struct work **link = &dog->first, *work; (work = *link);) {
            int ended = work->ended_ns != 0;
            if (faulted)
                throw(dog, "CUDA error: device-side assert triggered");
            if (!ended && now() - work->created_ns >= work->timeout_ns)
                time_out(dog, work);
            if (work->started_ns && dog->started < work->number)
                dog->started = work->number;
            if (ended) {
                dog->completed = work->number;
                work->retired = 1;
                *link = work->next;
            } else {
                link = &work->next;
            }
        }
        pthread_mutex_unlock(&dog->lock);
    }
    return NULL;
}

struct watchdog *new_watchdog(int with_thread) {
    struct watchdog *dog = malloc(sizeof *dog);
    *dog = (struct watchdog){-1, -1, -1, .lock = PTHREAD_MUTEX_INITIALIZER};
    if (with_thread)
        start_thread(run_watchdog, dog);
    return dog;
}

/* A work is never freed, since the GPU, the watchdog and the recorder all point to it. */
struct work *new_work(long number, long timeout_ns) {
    struct work *work = malloc(sizeof *work);
    *work = (struct work){number, timeout_ns, .created_ns = now()};
    return work;
}

void enqueue_work(struct watchdog *dog, struct work *work) {
    pthread_mutex_lock(&dog->lock);
    struct work **link = &dog->first;
    while (*link)
        link = &(*link)->next;
    *link = work;
    dog->enqueued = work->number;
    pthread_mutex_unlock(&dog->lock);
}
