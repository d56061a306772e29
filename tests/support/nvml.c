/* A stand-in for the NVIDIA driver's library, with two GPUs.
 * The file that FAKE_NVML names says what is wrong with the second: xid, ecc, lost, hot or blocks. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, NOT_SUPPORTED = 3, TIMEOUT = 10, LOST = 15 };
static int gpus[2] = {0, 1};
static int told;

static int ails(const int *gpu, const char *trouble) {
    char word[16] = "";
    FILE *file = fopen(getenv("FAKE_NVML"), "r");
    if (file) {
        if (fscanf(file, "%15s", word) != 1) word[0] = 0;
        fclose(file);
    }
    return *gpu == 1 && strcmp(word, trouble) == 0;
}

static int status(const int *gpu) {
    while (ails(gpu, "blocks")) sleep(1);
    return ails(gpu, "lost") ? LOST : OK;
}

int nvmlInitWithFlags(unsigned flags) { return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, int **gpu) { *gpu = &gpus[index]; return OK; }
int nvmlEventSetCreate(void **set) { *set = &told; return OK; }
int nvmlDeviceRegisterEvents(int *gpu, unsigned long long types, void *set) { return OK; }

int nvmlDeviceGetUUID(int *gpu, char *text, unsigned size) {
    snprintf(text, size, "GPU-%s", *gpu ? "bbbb-1" : "aaaa-0");
    return OK;
}

int nvmlDeviceGetUtilizationRates(int *gpu, unsigned *rates) { rates[0] = 100; return status(gpu); }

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
    *reasons = ails(gpu, "hot") ? 0x41 : 0x1;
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
    event[2] = 79;
    return OK;
}
