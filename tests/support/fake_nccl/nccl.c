/* libnccl.so.2, for programs that call NCCL without torch. It moves no data. */
#include <stdio.h>
#include <stdlib.h>

#include "driver.h"

typedef struct {
    char internal[128];
} ncclUniqueId;

struct comm {
    word *calls; /* For each rank: 1 once it has connected, plus the calls that it has reached. */
    int size, rank;
    long issued;
};

int ncclGetUniqueId(ncclUniqueId *id) {
    snprintf(id->internal, sizeof id->internal, ".nccl-XXXXXX");
    return mkdtemp(id->internal) == NULL;
}

int ncclCommInitRank(struct comm **made, int size, ncclUniqueId id, int rank) {
    char path[160];
    snprintf(path, sizeof path, "%s/calls", id.internal);
    struct comm *comm = *made = malloc(sizeof *comm);
    *comm = (struct comm){shared_words(path), size, rank, 1};
    open_link();
    comm->calls[rank] = 1;
    for (int peer = 0; peer < size; peer++)
        cuStreamSynchronize(&comm->calls[peer], 1);
    return 0;
}

int ncclAllReduce(void *in, void *out, size_t count, int type, int op, struct comm *comm,
                  void *stream) {
    comm->issued++;
    push((long)stream, TELL, &comm->calls[comm->rank], comm->issued);
    for (int peer = 0; peer < comm->size; peer++)
        push((long)stream, HEAR, &comm->calls[peer], comm->issued);
    push((long)stream, FINISH, NULL, 0);
    return 0;
}
