/* A stand-in for the NVIDIA driver's library, with two GPUs or as many as FAKE_NVML_GPUS says.
 * The file that FAKE_NVML names says what is wrong with the second: xid, ecc, lost, hot, blocks,
 * reset, pending, unmappable, asleep or NAME=NUMBER, where the name is xid, action, reasons, memory,
 * busy, watts, rows, replays, width, links, crc or recoveries. With `blackwell` in the file, every
 * GPU counts the errors of its links in fields, and with `starting` the driver never comes up.
 * A process with FAKE_NVML_ONLY=INDEX sees that GPU alone, as its first, like one in a device
 * cgroup. All GPUs have errors from before the job. The file that FAKE_NVML_READ names is removed
 * at the end of a reading. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, INVALID = 2, NOT_SUPPORTED = 3, TIMEOUT = 10, LOST = 15 };
enum { LINKS = 18, UINT = 1, ULONGLONG = 3 };
static int gpus[8] = {0, 1, 2, 3, 4, 5, 6, 7};
static int told;

struct field {
    unsigned id, link;
    long long timestamp, latency;
    int type, status;
    unsigned long long value;
};

/* Return where the trouble is named in the file, or NULL. */
static const char *ails(const int *gpu, const char *trouble) {
    static char text[256];
    const char *path = getenv("FAKE_NVML");
    if (*gpu != 1 || !path) return NULL;
    FILE *file = fopen(path, "r");
    if (!file || !fgets(text, sizeof text, file)) text[0] = 0;
    if (file) fclose(file);
    return strstr(text, trouble);
}

static int number(const int *gpu, const char *name, int otherwise) {
    const char *found = ails(gpu, name);
    return found ? (int)strtol(found + strlen(name), NULL, 0) : otherwise;
}

static int status(const int *gpu) {
    while (ails(gpu, "blocks")) sleep(1);
    return ails(gpu, "lost") ? LOST : OK;
}

int nvmlInitWithFlags(unsigned flags) {
    while (ails(&gpus[1], "starting")) sleep(1);
    return OK;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    const char *all = getenv("FAKE_NVML_GPUS");
    *count = getenv("FAKE_NVML_ONLY") ? 1 : all ? atoi(all) : 2;
    return OK;
}

int nvmlDeviceGetMinorNumber(int *gpu, unsigned *minor) { *minor = *gpu; return OK; }
int nvmlEventSetCreate(void **set) { *set = &told; return OK; }
int nvmlDeviceRegisterEvents(int *gpu, unsigned long long types, void *set) { return OK; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, int **gpu) {
    const char *only = getenv("FAKE_NVML_ONLY");
    *gpu = &gpus[only ? atoi(only) : index];
    return OK;
}

/* Only link 3 has new errors. */
static unsigned long long link_errors(int *gpu, unsigned link, int are_recoveries) {
    return 11 + (link == 3 ? number(gpu, are_recoveries ? "recoveries=" : "crc=", 0) : 0);
}

/* A field that is not supported fails, and holds rubbish. */
int nvmlDeviceGetFieldValues(int *gpu, int count, struct field *fields) {
    int blackwell = ails(&gpus[1], "blackwell") != NULL;
    for (struct field *one = fields; one < fields + count; one++) {
        int action = one->id == 230 ? number(gpu, "action=", ails(gpu, "reset") ? 1 : -1) : -1;
        *one = (struct field){one->id, one->link, .type = UINT, .value = 1};
        if (action >= 0) {
            one->value = action;
        } else if (one->id == 165 && ails(gpu, "asleep")) {
            one->value = 2;
        } else if (blackwell && (one->id == 208 || one->id == 214)) {
            one->type = ULONGLONG;
            one->value = link_errors(gpu, one->link, one->id == 214);
        } else {
            one->status = NOT_SUPPORTED;
        }
    }
    return OK;
}

int nvmlDeviceGetNvLinkState(int *gpu, unsigned link, unsigned *up) {
    *up = link < number(gpu, "links=", LINKS);
    return link < LINKS ? status(gpu) : INVALID;
}

int nvmlDeviceGetNvLinkErrorCounter(int *gpu, unsigned link, int kind, unsigned long long *count) {
    *count = kind == 1 || kind == 2 ? link_errors(gpu, link, kind == 1) : 0;
    return ails(&gpus[1], "blackwell") ? NOT_SUPPORTED : status(gpu);
}

int nvmlDeviceGetRemappedRows(int *gpu, unsigned *corrected, unsigned *uncorrected,
                              unsigned *pending, unsigned *failed) {
    *corrected = 4;
    *uncorrected = 1 + number(gpu, "rows=", 0);
    *pending = ails(gpu, "pending") != NULL;
    *failed = ails(gpu, "unmappable") != NULL;
    return status(gpu);
}

int nvmlDeviceGetPcieReplayCounter(int *gpu, unsigned *count) {
    *count = 900 + number(gpu, "replays=", 0);
    return status(gpu);
}

int nvmlDeviceGetMaxPcieLinkWidth(int *gpu, unsigned *lanes) { *lanes = 16; return OK; }

int nvmlDeviceGetCurrPcieLinkWidth(int *gpu, unsigned *lanes) {
    *lanes = number(gpu, "width=", 16);
    return status(gpu);
}

int nvmlDeviceGetUUID(int *gpu, char *text, unsigned size) {
    int letter = 'a' + *gpu;
    snprintf(text, size, "GPU-%c%c%c%c-%d", letter, letter, letter, letter, *gpu);
    return OK;
}

int nvmlDeviceGetUtilizationRates(int *gpu, unsigned *rates) {
    rates[0] = number(gpu, "busy=", 100);
    rates[1] = number(gpu, "memory=", 40);
    return status(gpu);
}

int nvmlDeviceGetPowerUsage(int *gpu, unsigned *milliwatts) {
    *milliwatts = 1000 * number(gpu, "watts=", 112);
    return *gpu ? status(gpu) : NOT_SUPPORTED;
}

int nvmlDeviceGetMemoryInfo(int *gpu, unsigned long long *bytes) {
    bytes[0] = 80ULL << 30;
    bytes[2] = 61ULL << 30;
    return status(gpu);
}

int nvmlDeviceGetClockInfo(int *gpu, int type, unsigned *megahertz) {
    *megahertz = ails(gpu, "hot") ? 400 : 1980;
    return status(gpu);
}

/* Only under its old name, as in a driver before 535. */
int nvmlDeviceGetCurrentClocksThrottleReasons(int *gpu, unsigned long long *reasons) {
    *reasons = ails(gpu, "hot") ? 0x49 : number(gpu, "reasons=", 0x1);
    return status(gpu);
}

int nvmlDeviceGetTotalEccErrors(int *gpu, int type, int counter, unsigned long long *count) {
    *count = ails(gpu, "ecc") ? 7 : 5;
    if (*gpu == 1 && getenv("FAKE_NVML_READ")) unlink(getenv("FAKE_NVML_READ"));
    return status(gpu);
}

int nvmlEventSetWait_v2(void *set, unsigned long long *event, unsigned limit_ms) {
    if (told || !ails(&gpus[1], "xid")) return TIMEOUT;
    told = 1;
    event[0] = (unsigned long long)&gpus[1];
    event[2] = number(&gpus[1], "xid=", 79);
    return OK;
}
