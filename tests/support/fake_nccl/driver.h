/* What nccl.c uses of driver.c. native.py repeats the kinds of operation. */
typedef _Atomic long word;

enum {
    DELAY,  /* Run for `value` nanoseconds, as a kernel does. */
    AWAIT,  /* Wait until the word has reached `value`. */
    STAMP,  /* Write the time to the word. */
    TELL,   /* Write `value` to a shared word, over the link. */
    HEAR,   /* Wait until a shared word has reached `value`, or the communicators are aborted. */
    FINISH, /* End a transfer. The proxy thread spins while one of these is queued. */
    FAULT,  /* Fail, and stop the GPU for good. */
};

/* Queue an operation on a stream, and return how many that stream has been given. */
long push(int stream, int kind, word *at, long value);
/* Spin until the word has reached `value`. Return whether the GPU has failed. */
int cuStreamSynchronize(word *at, long value);
/* Open the process's socket and start its proxy thread, unless that has been done. */
void open_link(void);
/* Map a file of words, which are 0 at first. */
word *shared_words(const char *path);
