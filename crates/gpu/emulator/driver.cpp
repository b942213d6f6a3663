// The emulated driver. The file `gpus` beside it has a line for each GPU, with its memory in MiB.
//
// Other files beside it change what it does:
//
//   report      gets a line for each launch of a graph or a kernel, each product of cuBLAS's, and each copy's bytes
//   unplugged   the last GPU fails
//   status      cuInit returns the number in it
//   no-graphs   no graph can be instantiated
//   planted     has the number for `is_planted`
//   taken       another process has this many bytes of each GPU
//   overhead    each allocation takes this many more bytes than it asks for

#include "driver.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <fstream>
#include <map>
#include <mutex>
#include <utility>

namespace {

struct Gpu {
    int index;
    uint64_t total, used;
    std::atomic<bool> has_faulted;
};

struct Graph {
    int gpu;
    std::vector<Work> works;
};

// Fresh memory is NaN, so that reading it shows. Past this, filling would only cost time.
constexpr uint64_t POISONED_BYTES = 1 << 20;

Gpu gpus[16];
int gpu_count;
Allocation allocations[MOST_ALLOCATIONS];
uint64_t allocation_count;
std::mutex memory;
thread_local std::vector<Gpu*> contexts;

// Pinned buffers, by their address on the host. Each has a number among the allocations too.
std::map<const char*, uint64_t> pinned;
uint64_t overhead;

long number_in(const std::string& name) {
    long number = 0;
    return std::ifstream(own_file(name)) >> number, number;
}

bool is_pinned(const char* start, size_t len) {
    std::lock_guard lock(memory);
    const auto after = pinned.upper_bound(start);
    return after != pinned.begin() && start + len <= std::prev(after)->first + allocations[std::prev(after)->second].len;
}

Status check(const Stream* stream) {
    return stream->gpu != current_gpu() ? INVALID_CONTEXT : gpus[stream->gpu].has_faulted ? FAULT : SUCCESS;
}

Status drain(Stream* stream) {
    if (stream->is_capturing) return CAPTURING;
    if (stream->gpu == gpu_count - 1 && has_file("unplugged")) fault(stream->gpu, "unplugged");
    for (Work& work : std::exchange(stream->queued, {})) {
        if (check(stream) == SUCCESS) work();
    }
    return check(stream);
}

Status touch(Stream* stream, uint64_t address, uint64_t len, std::function<void(char*)> use) {
    if (!bytes_at(stream->gpu, address, len)) return INVALID_VALUE;
    return enqueue(stream, [=] {
        char* bytes = bytes_at(stream->gpu, address, len);
        return bytes ? (use(bytes), SUCCESS) : fault(stream->gpu, "memory was freed before it was used");
    });
}

}  // namespace

int current_gpu() { return contexts.empty() ? -1 : contexts.back()->index; }
char* bytes_at(int gpu, uint64_t address, uint64_t len) { return resolve(allocations, gpu, address, len); }

Status enqueue(Stream* stream, Work work) {
    if (check(stream) == SUCCESS) (stream->is_capturing ? stream->captured : stream->queued).push_back(std::move(work));
    return check(stream);
}

Status fault(int gpu, const std::string& cause) {
    if (!gpus[gpu].has_faulted.exchange(true)) std::fprintf(stderr, "emulated GPU %d: %s\n", gpu, cause.c_str());
    return FAULT;
}

std::string own_file(const std::string& name) {
    static const std::string path = [] {
        Dl_info library;
        return dladdr(gpus, &library), library.dli_fname;
    }();
    return path.substr(0, path.rfind('/') + 1) + name;
}

bool has_file(const std::string& name) { return access(own_file(name).c_str(), F_OK) == 0; }

void report(const Stream* stream, const std::string& line) {
    if (!stream->is_capturing && has_file("report")) std::ofstream(own_file("report"), std::ios::app) << line + "\n";
}

#define API extern "C" __attribute__((visibility("default"))) Status

API cuInit(unsigned flags) {
    static std::once_flag once;
    std::call_once(once, [] {
        std::ifstream sizes(own_file("gpus"));
        for (uint64_t size; gpu_count < 16 && sizes >> size; gpu_count++) {
            gpus[gpu_count].index = gpu_count;
            gpus[gpu_count].total = size << 20;
        }
    });
    overhead = number_in("overhead");
    if (has_file("status")) return (Status)number_in("status");
    return flags ? INVALID_VALUE : gpu_count ? SUCCESS : NO_DEVICE;
}

API cuDriverGetVersion(int* version) { return *version = 12040, SUCCESS; }
API cuDeviceGetCount(int* count) { return *count = gpu_count, SUCCESS; }
API cuDeviceGet(int* device, int ordinal) { return *device = ordinal, ordinal < gpu_count ? SUCCESS : INVALID_VALUE; }
API cuDeviceGetName(char* name, int len, int) { return std::snprintf(name, len, "Emulated GPU"), SUCCESS; }
API cuDevicePrimaryCtxRetain(Gpu** context, int device) { return *context = &gpus[device], SUCCESS; }
API cuDevicePrimaryCtxRelease_v2(int) { return SUCCESS; }
API cuCtxPushCurrent_v2(Gpu* context) { return contexts.push_back(context), SUCCESS; }

API cuGetErrorString(Status status, const char** text) {
    *text = status == OUT_OF_MEMORY ? "out of memory" : status == FAULT ? "an illegal memory access was encountered" : nullptr;
    return *text ? SUCCESS : INVALID_VALUE;
}

API cuDeviceGetAttribute(int* value, int attribute, int) {
    *value = attribute == 75 ? 9 : 0;
    return attribute == 75 || attribute == 76 ? SUCCESS : INVALID_VALUE;
}

API cuDeviceGetP2PAttribute(int* value, int attribute, int, int) { return *value = 0, attribute == 3 ? SUCCESS : INVALID_VALUE; }

API cuCtxPopCurrent_v2(Gpu** context) {
    if (contexts.empty()) return INVALID_CONTEXT;
    *context = contexts.back();
    return contexts.pop_back(), SUCCESS;
}

API cuMemGetInfo_v2(size_t* free, size_t* total) {
    if (contexts.empty()) return INVALID_CONTEXT;
    std::lock_guard lock(memory);
    *total = contexts.back()->total;
    return *free = *total - std::min(*total, contexts.back()->used + number_in("taken")), SUCCESS;
}

API cuMemAlloc_v2(uint64_t* address, size_t len) {
    if (contexts.empty()) return INVALID_CONTEXT;
    std::lock_guard lock(memory);
    Gpu& gpu = *contexts.back();
    if (len == 0) return INVALID_VALUE;
    if (gpu.used + len + overhead > gpu.total || allocation_count + 1 == MOST_ALLOCATIONS) return OUT_OF_MEMORY;
    void* bytes = mmap(nullptr, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (bytes == MAP_FAILED) return OUT_OF_MEMORY;
    std::memset(bytes, 0xff, std::min<uint64_t>(len, POISONED_BYTES));
    gpu.used += len + overhead;
    allocations[++allocation_count] = {(char*)bytes, len, gpu.index};
    return *address = allocation_count << OFFSET_BITS, SUCCESS;
}

API cuMemFree_v2(uint64_t address) {
    std::lock_guard lock(memory);
    Allocation& it = allocations[address >> OFFSET_BITS];
    if (!it.bytes || bytes_at(current_gpu(), address, it.len) != it.bytes) return INVALID_VALUE;
    munmap(std::exchange(it.bytes, nullptr), it.len);
    return gpus[it.gpu].used -= it.len + overhead, SUCCESS;
}

API cuMemHostAlloc(char** start, size_t len, unsigned flags) {
    if (contexts.empty() || len == 0 || flags != 2) return INVALID_VALUE;
    std::lock_guard lock(memory);
    *start = (char*)mmap(nullptr, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (*start == MAP_FAILED || allocation_count + 1 == MOST_ALLOCATIONS) return OUT_OF_MEMORY;
    allocations[pinned[*start] = ++allocation_count] = {*start, len, current_gpu()};
    return SUCCESS;
}

API cuMemHostGetDevicePointer_v2(uint64_t* address, const char* start, unsigned flags) {
    std::lock_guard lock(memory);
    return !pinned.count(start) || flags ? INVALID_VALUE : (*address = pinned[start] << OFFSET_BITS, SUCCESS);
}

API cuMemFreeHost(char* start) {
    std::lock_guard lock(memory);
    if (!pinned.count(start)) return INVALID_VALUE;
    Allocation& it = allocations[pinned.extract(start).mapped()];
    return munmap(std::exchange(it.bytes, nullptr), it.len), SUCCESS;
}

API cuMemsetD32Async(uint64_t to, unsigned value, size_t count, Stream* stream) {
    return touch(stream, to, 4 * count, [=](char* bytes) {
        // Writing only what differs leaves the untouched pages of a large cache out of memory.
        for (unsigned* word = (unsigned*)bytes; word < (unsigned*)bytes + count; word++) {
            if (*word != value) *word = value;
        }
    });
}

// A real driver also takes memory that is not pinned, but then holds the host up.
API cuMemcpyHtoDAsync_v2(uint64_t to, const char* from, size_t len, Stream* stream) {
    if (!is_pinned(from, len)) return INVALID_VALUE;
    report(stream, "upload " + std::to_string(len));
    return stream->is_capturing ? CAPTURING : touch(stream, to, len, [=](char* bytes) { std::memcpy(bytes, from, len); });
}

API cuMemcpyDtoHAsync_v2(void* to, uint64_t from, size_t len, Stream* stream) {
    report(stream, "download " + std::to_string(len));
    return stream->is_capturing ? CAPTURING : touch(stream, from, len, [=](char* bytes) { std::memcpy(to, bytes, len); });
}

API cuStreamCreate(Stream** stream, unsigned) {
    return contexts.empty() ? INVALID_CONTEXT : (*stream = new Stream{current_gpu(), false, {}, {}}, SUCCESS);
}

API cuStreamDestroy_v2(Stream* stream) { return delete stream, SUCCESS; }
API cuStreamQuery(Stream* stream) { return drain(stream); }
API cuStreamSynchronize(Stream* stream) { return drain(stream); }

// A cubin is the path of a shared library.
API cuModuleLoadData(void** module, const char* image) { return (*module = dlopen(image, RTLD_NOW)) ? SUCCESS : INVALID_VALUE; }
API cuModuleUnload(void*) { return SUCCESS; }

API cuModuleGetFunction(const Kernel** kernel, void* module, const char* name) {
    return (*kernel = (const Kernel*)dlsym(module, (std::string("kernel_") + name).c_str())) ? SUCCESS : NOT_FOUND;
}

API cuLaunchKernel(const Kernel* kernel, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned threads_y,
                   unsigned threads_z, unsigned shared_bytes, Stream* stream, void** parameters, void** extra) {
    const bool is_grid = x && y && z && x < 1u << 31 && y < 1 << 16 && z < 1 << 16;
    const bool is_block = threads && threads % 32 == 0 && threads <= kernel->most_threads && threads_y * threads_z == 1;
    if (!is_grid || !is_block || shared_bytes || extra) return INVALID_VALUE;
    std::vector<uint64_t> arguments(kernel->argument_bytes / 8);
    std::memcpy(arguments.data(), parameters[0], kernel->argument_bytes);
    report(stream, std::string("launch ") + kernel->name);
    return enqueue(stream, [=, gpu = stream->gpu, planted = has_file("planted") ? (int)number_in("planted") : 0] {
        const char* cause = kernel->run({{x, y, z}, threads, arguments.data(), allocations, gpu, planted});
        return cause ? fault(gpu, std::string(kernel->name) + ": " + cause) : SUCCESS;
    });
}

API cuStreamBeginCapture_v2(Stream* stream, int mode) {
    return mode < 0 || mode > 2 || std::exchange(stream->is_capturing, true) ? INVALID_VALUE : check(stream);
}

API cuStreamEndCapture(Stream* stream, Graph** graph) {
    if (!std::exchange(stream->is_capturing, false)) return INVALID_VALUE;
    return *graph = new Graph{stream->gpu, std::exchange(stream->captured, {})}, SUCCESS;
}

API cuGraphInstantiateWithFlags(Graph** executable, Graph* graph, unsigned long long) {
    return has_file("no-graphs") ? OUT_OF_MEMORY : (*executable = new Graph(*graph), SUCCESS);
}

API cuGraphDestroy(Graph* graph) { return delete graph, SUCCESS; }
API cuGraphExecDestroy(Graph* executable) { return delete executable, SUCCESS; }

API cuGraphLaunch(Graph* executable, Stream* stream) {
    report(stream, "graph");
    if (executable->gpu != stream->gpu) return INVALID_CONTEXT;
    for (const Work& work : executable->works) enqueue(stream, work);
    return check(stream);
}
