/* A stand-in for the NVIDIA driver's library, with two GPUs.
 * The file that FAKE_NVML names says what is wrong with the second: xid, ecc, lost, hot, blocks,
 * reset, xid=NUMBER, reasons=BITS or memory=PERCENT. A process with FAKE_NVML_ONLY=INDEX sees that
 * GPU alone, as its first, like one in a device cgroup. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, NOT_SUPPORTED = 3, TIMEOUT = 10, LOST = 15 };
static int gpus[2] = {0, 1};
static int told;

/* Return where the trouble is named in the file, or NULL. */
static const char *ails(const int *gpu, const char *trouble) {
    static char text[64];
    FILE *file = fopen(getenv("FAKE_NVML"), "r");
    if (!file || !fgets(text, sizeof text, file)) text[0] = 0;
    if (file) fclose(file);
    return *gpu == 1 ? strstr(text, trouble) : NULL;
}

static int number(const int *gpu, const char *name, int otherwise) {
    const char *found = ails(gpu, name);
    return found ? (int)strtol(found + strlen(name), NULL, 0) : otherwise;
}

static int status(const int *gpu) {
    while (ails(gpu, "blocks")) sleep(1);
    return ails(gpu, "lost") ? LOST : OK;
}

int nvmlInitWithFlags(unsigned flags) { return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = getenv("FAKE_NVML_ONLY") ? 1 : 2; return OK; }
int nvmlDeviceGetMinorNumber(int *gpu, unsigned *minor) { *minor = *gpu; return OK; }
int nvmlEventSetCreate(void **set) { *set = &told; return OK; }
int nvmlDeviceRegisterEvents(int *gpu, unsigned long long types, void *set) { return OK; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, int **gpu) {
    const char *only = getenv("FAKE_NVML_ONLY");
    *gpu = &gpus[only ? atoi(only) : index];
    return OK;
}

/* The recovery action. Where it is not supported, the field fails and holds rubbish. */
int nvmlDeviceGetFieldValues(int *gpu, int count, unsigned *field) {
    field[7] = field[0] == 230 && ails(gpu, "reset") ? OK : NOT_SUPPORTED;
    field[8] = 1;
    return OK;
}

int nvmlDeviceGetUUID(int *gpu, char *text, unsigned size) {
    snprintf(text, size, "GPU-%s", *gpu ? "bbbb-1" : "aaaa-0");
    return OK;
}

int nvmlDeviceGetUtilizationRates(int *gpu, unsigned *rates) {
    rates[0] = 100;
    rates[1] = number(gpu, "memory=", 40);
    return status(gpu);
}

int nvmlDeviceGetPowerUsage(int *gpu, unsigned *milliwatts) {
    *milliwatts = 112000;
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

/* Both have errors from before the job. */
int nvmlDeviceGetTotalEccErrors(int *gpu, int type, int counter, unsigned long long *count) {
    *count = ails(gpu, "ecc") ? 7 : 5;
    return status(gpu);
}

int nvmlEventSetWait_v2(void *set, unsigned long long *event, unsigned limit_ms) {
    if (told || !ails(&gpus[1], "xid")) return TIMEOUT;
    told = 1;
    event[0] = (unsigned long long)&gpus[1];
    event[2] = number(&gpus[1], "xid=", 79);
    return OK;
}
