// The emulated NVRTC, cuBLAS and NCCL.

#include <sys/statvfs.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <cstdlib>
#include <fstream>
#include <memory>
#include <mutex>
#include <sstream>

#include "driver.h"

#define API extern "C" __attribute__((visibility("default")))

static std::string read(const std::string& path) {
    std::stringstream text;
    text << std::ifstream(path).rdbuf();
    return text.str();
}

// NVRTC has g++ compile the source, through the script `compile`. A file `edit.sed` beside the library damages it first.
// The file `compilations` gets a line each time.

struct Program {
    std::string source, log, cubin;
};

API int nvrtcVersion(int* major, int* minor) { return *major = 12, *minor = 0; }
API const char* nvrtcGetErrorString(int) { return "NVRTC_ERROR_COMPILATION"; }
API int nvrtcDestroyProgram(Program** program) { return delete *program, 0; }
API int nvrtcGetProgramLogSize(Program* program, size_t* len) { return *len = program->log.size() + 1, 0; }
API int nvrtcGetProgramLog(Program* program, char* log) { return std::strcpy(log, program->log.c_str()), 0; }
API int nvrtcGetCUBINSize(Program* program, size_t* len) { return *len = program->cubin.size() + 1, 0; }
API int nvrtcGetCUBIN(Program* program, char* cubin) { return std::strcpy(cubin, program->cubin.c_str()), 0; }

API int nvrtcCreateProgram(Program** program, const char* source, const char*, int, const char* const*, const char* const*) {
    return *program = new Program{source, "", ""}, 0;
}

API int nvrtcCompileProgram(Program* program, int, const char* const*) {
    static std::mutex one_at_a_time;
    std::lock_guard lock(one_at_a_time);
    std::ofstream(own_file("source.cu")) << program->source;
    const int status = std::system(("'" + own_file("compile") + "'").c_str());
    program->log = read(own_file("log"));
    program->cubin = read(own_file("cubin"));
    return status ? 6 : 0;
}

// This is not zero while only some ranks have launched an all-reduce. A real cuBLAS might then deadlock.
static std::atomic<int> half_launched_sums;

// cuBLAS, whose matrices are by columns.

struct Blas {
    int gpu;
    Stream* stream;
    int math_mode;
};

API const char* cublasGetStatusString(int) { return "CUBLAS_STATUS_INVALID_VALUE"; }
API int cublasCreate_v2(Blas** blas) { return *blas = new Blas{current_gpu(), nullptr, 0}, current_gpu() < 0; }
API int cublasDestroy_v2(Blas* blas) { return delete blas, 0; }
API int cublasSetStream_v2(Blas* blas, Stream* stream) { return blas->stream = stream, blas->gpu != stream->gpu; }
API int cublasSetMathMode(Blas* blas, int mode) { return blas->math_mode = mode, 0; }
API int cublasSetWorkspace_v2(Blas* blas, uint64_t address, size_t len) { return address % 256 || !bytes_at(blas->gpu, address, len); }

// This supports only `C = alpha * transpose(A) * B`, from f16 to f32 or f16. With f16, a real one might keep partial sums
// in that type, unless its math mode forbids it.
API int cublasGemmEx(Blas* blas, int op_a, int op_b, int m, int n, int k, const float* alpha, uint64_t a, int type_a, int lda,
                     uint64_t b, int type_b, int ldb, const float* beta, uint64_t c, int type_c, int ldc, int compute, int) {
    const bool is_narrow = type_c == 2 && blas->math_mode == 16;
    const bool is_known = op_a == 1 && op_b == 0 && type_a == 2 && type_b == 2 && (type_c == 0 || is_narrow) && compute == 68 && *beta == 0;
    if (!is_known || m < 1 || n < 1 || k < 1 || lda < k || ldb < k || ldc < m || !blas->stream || half_launched_sums) return 7;
    report(blas->stream, is_narrow ? "gemm f16" : "gemm f32");
    return enqueue(blas->stream, [=, alpha = *alpha, gpu = blas->gpu] {
        const auto* as = (const uint16_t*)bytes_at(gpu, a, 2 * ((m - 1ull) * lda + k));
        const auto* bs = (const uint16_t*)bytes_at(gpu, b, 2 * ((n - 1ull) * ldb + k));
        char* cs = bytes_at(gpu, c, (is_narrow ? 2 : 4) * ((n - 1ull) * ldc + m));
        if (!as || !bs || !cs) return fault(gpu, "cublasGemmEx: a matrix was out of bounds");
        std::vector<float> across((size_t)k * n), sums(n);
        for (size_t at = 0; at < across.size(); at++) across[at] = widen(bs[at % n * ldb + at / n]);
        for (size_t i = 0; i < (size_t)m; i++) {
            std::fill(sums.begin(), sums.end(), 0.0f);
            for (size_t depth = 0; depth < (size_t)k; depth++) {
                const float weight = widen(as[i * lda + depth]);
                for (int j = 0; j < n; j++) sums[j] += weight * across[depth * n + j];
            }
            for (size_t j = 0; j < (size_t)n; j++) {
                if (is_narrow) ((uint16_t*)cs)[j * ldc + i] = narrow(alpha * sums[j]);
                else ((float*)cs)[j * ldc + i] = alpha * sums[j];
            }
        }
        return SUCCESS;
    });
}

// NCCL. Where a real all-reduce would hang, this one gives up after a while. It does not start for as long as
// there is a file `stuck`.

struct Clique {
    size_t ranks, rounds = 0;
    std::mutex mutex;
    std::condition_variable summed;
    std::vector<float*> arrived;
    size_t count = 0;
    std::atomic<size_t> launches{0};
};

struct Communicator {
    std::shared_ptr<Clique> clique;
    int gpu;
};

API const char* ncclGetErrorString(int status) { return status == 2 ? "no space left in /dev/shm" : "invalid argument"; }
API int ncclGetVersion(int* version) { return *version = 22705, 0; }
API const char* ncclGetLastError(Communicator*) { return ""; }
API int ncclCommDestroy(Communicator* communicator) { return delete communicator, 0; }

// As over PCIe: in each channel, the ring and both directions of the tree have connections that hold all three buffers.
static uint64_t shared_bytes(int ranks) {
    auto setting = [](const char* name, uint64_t usual) { return std::getenv(name) ? std::stoull(std::getenv(name)) : usual; };
    const uint64_t buffers = setting("NCCL_BUFFSIZE", 4 << 20) + setting("NCCL_LL128_BUFFSIZE", 4915200) + setting("NCCL_LL_BUFFSIZE", 512 << 10);
    return setting("NCCL_MAX_NCHANNELS", 4) * (ranks + 2 * (ranks - 1)) * (buffers + 8192);
}

API int ncclCommInitAll(Communicator** communicators, int count, const int* gpus) {
    while (has_file("stuck")) usleep(10000);
    struct statvfs shared;
    if (statvfs("/dev/shm", &shared) == 0 && shared.f_bavail * shared.f_frsize < shared_bytes(count)) return 2;
    const auto clique = std::make_shared<Clique>();
    clique->ranks = count;
    for (int rank = 0; rank < count; rank++) communicators[rank] = new Communicator{clique, gpus[rank]};
    return 0;
}

API int ncclAllReduce(uint64_t from, uint64_t to, size_t count, int type, int op, Communicator* communicator, Stream* stream) {
    if (from != to || type != 7 || op != 0 || communicator->gpu != stream->gpu || stream->is_capturing) return 4;
    half_launched_sums += ++communicator->clique->launches % communicator->clique->ranks ? 1 : 1 - (int)communicator->clique->ranks;
    return enqueue(stream, [=, gpu = stream->gpu] {
        Clique& clique = *communicator->clique;
        std::unique_lock lock(clique.mutex);
        auto* values = (float*)bytes_at(gpu, to, 4 * count);
        if (!values) return fault(gpu, "ncclAllReduce: out of bounds");
        if (!clique.arrived.empty() && clique.count != count) return fault(gpu, "ncclAllReduce: the counts differ");
        clique.count = count;
        clique.arrived.push_back(values);
        if (clique.arrived.size() < clique.ranks) {
            const size_t round = clique.rounds;
            const auto is_over = [&] { return clique.rounds != round; };
            const bool is_unplugged = has_file("unplugged");
            const bool has_summed = clique.summed.wait_for(lock, std::chrono::seconds(is_unplugged ? 1 : 300), is_over);
            return has_summed ? SUCCESS : fault(gpu, "ncclAllReduce: a rank never came");
        }
        for (size_t i = 0; i < count; i++) {
            double sum = 0;
            for (float* rank : clique.arrived) sum += rank[i];
            for (float* rank : clique.arrived) rank[i] = sum;
        }
        clique.arrived.clear();
        clique.rounds++;
        clique.summed.notify_all();
        return SUCCESS;
    });
}
