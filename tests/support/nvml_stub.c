/* Enough of libnvidia-ml for the real Python binding. Three cards: one is healthy, one may not
 * be opened, and one does not report its memory. -DOLD leaves out the v2 memory call.
 * The memory call never returns once the file named by NVML_STUB_HANG exists. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 3, NO_PERMISSION = 4, INSUFFICIENT_SIZE = 7 };
#define GIB (1ULL << 30)
#define INDEX(handle) ((int)(intptr_t)(handle) - 1)

typedef struct { char legacy[16]; unsigned ids[5]; char bus_id[32]; } Pci;
typedef struct { unsigned long long total, free, used; } Memory;
typedef struct { unsigned version; unsigned long long total, reserved, free, used; } MemoryV2;

int nvmlInitWithFlags(unsigned flags) { return SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 3; return SUCCESS; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **handle) {
    *handle = (void *)(intptr_t)(index + 1);
    return index == 1 ? NO_PERMISSION : SUCCESS;
}

int nvmlDeviceGetUUID(void *handle, char *text, unsigned size) {
    snprintf(text, size, "GPU-11111111-2222-3333-4444-55555555555%d", INDEX(handle));
    return SUCCESS;
}

int nvmlDeviceGetName(void *handle, char *text, unsigned size) {
    snprintf(text, size, INDEX(handle) ? "NVIDIA GB10" : "NVIDIA GeForce RTX 3090");
    return SUCCESS;
}

int nvmlDeviceGetPciInfo_v3(void *handle, Pci *pci) {
    snprintf(pci->bus_id, sizeof pci->bus_id, "00000000:%02X:00.0", 10 + INDEX(handle));
    return SUCCESS;
}

typedef struct { unsigned pid; unsigned long long used; unsigned instance, compute_instance; } Process;

/* The caller itself holds 13 GiB of the first card. */
int nvmlDeviceGetComputeRunningProcesses_v3(void *handle, unsigned *count, Process *list) {
    if (INDEX(handle)) return NOT_SUPPORTED;
    int has_room = *count > 0;
    *count = 1;
    if (!has_room) return INSUFFICIENT_SIZE;
    list[0] = (Process){getpid(), 13 * GIB, 0, 0};
    return SUCCESS;
}

static int memory_status(void *handle) {
    const char *flag = getenv("NVML_STUB_HANG");
    if (flag && access(flag, F_OK) == 0)
        for (;;) sleep(60);
    return INDEX(handle) ? NOT_SUPPORTED : SUCCESS;
}

int nvmlDeviceGetMemoryInfo(void *handle, Memory *memory) {
    *memory = (Memory){24 * GIB, 10 * GIB, 14 * GIB};
    return memory_status(handle);
}

#ifndef OLD
int nvmlDeviceGetMemoryInfo_v2(void *handle, MemoryV2 *memory) {
    *memory = (MemoryV2){memory->version, 24 * GIB, 1 * GIB, 10 * GIB, 13 * GIB};
    return memory_status(handle);
}
#endif
