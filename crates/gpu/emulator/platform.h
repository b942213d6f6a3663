// The twin of cuda/platform.cu, and of what CUDA itself provides. Each thread of a block is a fiber.
//
// A warp runs all the way to its next barrier before the next warp starts, and blocks alternate the order of their warps.
// That is as far apart as a GPU may let them drift, so a missing barrier gives a wrong result every time.
#pragma once
#define EMULATED

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <memory>
#include <type_traits>
#include <utility>
#include <vector>

#include "machine.h"

typedef float f32;
typedef double f64;
typedef int i32;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef unsigned short f16;

struct Dim {
    unsigned x, y, z;
};

namespace emulator {

enum class State { Ready, AtWarp, AtBarrier, Done };

struct Fiber {
    jmp_buf resume;
    State state;
    std::unique_ptr<char[]> stack;
};

struct Block {
    Dim thread, index, size;
    const Launch* launch;
    void (*body)(const void*);
    const char* fault;
    jmp_buf scheduler;
    std::vector<std::unique_ptr<Fiber>> fibers;
    // What the lanes of the running warp have handed in, and what they get back.
    u32 given[32][6], shared[32][6];
    f32 product[16][8];
    bool wants_product;
};

static thread_local Block* block;

__attribute__((noinline)) static void pause(State state) {
    Fiber& fiber = *block->fibers[block->thread.x];
    fiber.state = state;
    if (!_setjmp(fiber.resume)) _longjmp(block->scheduler, 1);
}

__attribute__((noinline)) static void resume(unsigned thread) {
    block->thread.x = thread;
    if (!_setjmp(block->scheduler)) _longjmp(block->fibers[thread]->resume, 1);
}

[[noreturn]] static void fail(const char* fault) {
    block->fault = fault;
    _longjmp(block->scheduler, 1);
}

// Only the first switch to a fiber uses ucontext, which makes a system call each time.
__attribute__((noinline)) static void add_fiber() {
    constexpr size_t STACK_BYTES = 64 << 10;
    block->thread.x = block->fibers.size();
    block->fibers.emplace_back(new Fiber{{}, State::Done, std::unique_ptr<char[]>(new char[STACK_BYTES])});
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = block->fibers.back()->stack.get();
    context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, [] {
        for (;;) {
            pause(State::Done);
            block->body(block->launch->arguments);
        }
    }, 0);
    if (!_setjmp(block->scheduler)) setcontext(&context);
}

// The layout is that of `mma.m16n8k16` in NVIDIA's PTX ISA.
static void multiply_fragments() {
    f32 a[16][16], b[16][8];
    for (int lane = 0; lane < 32; lane++) {
        const int line = lane / 4, k = lane % 4 * 2;
        auto half = [&](int i) { return widen(block->given[lane][i / 2] >> i % 2 * 16); };
        for (int i = 0; i < 8; i++) a[line + i / 2 % 2 * 8][k + i % 2 + i / 4 * 8] = half(i);
        for (int i = 0; i < 4; i++) b[k + i % 2 + i / 2 * 8][line] = half(8 + i);
    }
    for (int row = 0; row < 16; row++) {
        f32 sums[8] = {};
        for (int k = 0; k < 16; k++)
            for (int column = 0; column < 8; column++) sums[column] += a[row][k] * b[k][column];
        std::memcpy(block->product[row], sums, sizeof sums);
    }
}

// Runs a warp until it is at a barrier or done, and says which.
static State run_warp(unsigned first) {
    for (;;) {
        int counts[4] = {};
        for (unsigned thread = first; thread < first + 32 && !block->fault; thread++) {
            if (block->fibers[thread]->state != State::Done) resume(thread);
            counts[(int)block->fibers[thread]->state]++;
        }
        const int waiting = counts[(int)State::AtWarp];
        if (waiting % 32 && !block->fault) block->fault = "only some lanes of a warp shuffled or multiplied";
        if (!waiting || block->fault) return counts[(int)State::AtBarrier] ? State::AtBarrier : State::Done;
        if (block->wants_product) multiply_fragments();
        else std::memcpy(block->shared, block->given, sizeof block->given);
    }
}

static void run_block(bool is_reversed) {
    const unsigned warps = block->size.x / 32;
    for (unsigned thread = 0; thread < block->size.x; thread++) block->fibers[thread]->state = State::Ready;
    for (bool is_waiting = true; is_waiting && !block->fault;) {
        is_waiting = false;
        for (unsigned warp = 0; warp < warps && !block->fault; warp++) {
            is_waiting |= run_warp(32 * (is_reversed ? warps - 1 - warp : warp)) == State::AtBarrier;
        }
    }
}

static const char* run(const Launch& launch, void (*body)(const void*)) {
    static thread_local std::unique_ptr<Block> own;
    // A fault leaves fibers in the middle of their kernel.
    if (!own || own->fault) own.reset(block = new Block());
    block->launch = &launch;
    block->body = body;
    block->size = {launch.threads, 1, 1};
    while (block->fibers.size() < launch.threads) add_fiber();
    for (unsigned index = 0; index < launch.grid[0] * launch.grid[1] * launch.grid[2] && !block->fault; index++) {
        block->index = {index % launch.grid[0], index / launch.grid[0] % launch.grid[1], index / launch.grid[0] / launch.grid[1]};
        run_block(index % 2);
    }
    return block->fault;
}

template <class T> T exchange(T value, int from) {
    std::memcpy(block->given[block->thread.x % 32], &value, sizeof value);
    block->wants_product = false;
    pause(State::AtWarp);
    std::memcpy(&value, block->shared[from % 32], sizeof value);
    return value;
}

}  // namespace emulator

#define threadIdx (emulator::block->thread)
#define blockIdx (emulator::block->index)
#define blockDim (emulator::block->size)
#define __shared__ static thread_local
#define __expf expf
#define FUNCTION inline
#define KERNEL(name, Arguments, threads, blocks)                                                                   \
    static void name(const Arguments& a);                                                                          \
    extern "C" const Kernel kernel_##name = {#name, sizeof(Arguments), threads, [](const Launch& launch) {         \
        return emulator::run(launch, [](const void* arguments) { name(*(const Arguments*)arguments); });           \
    }};                                                                                                            \
    static void name(const Arguments& a)

template <class T> struct Out {
    uint64_t address;

    explicit operator bool() const { return address; }
    T& operator[](int index) const {
        const Launch& launch = *emulator::block->launch;
        char* item = resolve(launch.allocations, launch.gpu, (*this + index).address, sizeof(T));
        if (!item) emulator::fail("an access was out of bounds");
        if (address % alignof(T)) emulator::fail("an access was misaligned");
        return *(T*)item;
    }
    Out operator+(int count) const { return {address + (int64_t)count * sizeof(T)}; }
    Out row(int index, int width) const { return {address + (int64_t)index * width * sizeof(T)}; }
    template <class U> Out<const U> as() const { return {address}; }
    template <class U> Out<U> as_writable() const { return {address}; }
};

using std::max;
using std::min;

inline u32 __float_as_uint(f32 value) { return same_bits<u32>(value); }
inline f32 __uint_as_float(u32 bits) { return same_bits<f32>(bits); }
inline void __syncthreads() { emulator::pause(emulator::State::AtBarrier); }
inline void prefetch(const f16&) {}
inline void __syncwarp() { emulator::exchange(0, 0); }
inline f32 __fdividef(f32 a, f32 b) { return a / b; }
inline f32 __fmul_rn(f32 a, f32 b) { return a * b; }
template <class T> T atomicAdd(T* to, T value) { return std::exchange(*to, *to + value); }
// For tests that damage the source in many ways at once: whether the fault of this number is the one to show.
inline bool is_planted(int fault) { return emulator::block->launch->planted_fault == fault; }
template <class T> T __shfl_sync(u32, T value, int from) { return emulator::exchange(value, from); }
template <class T> T __shfl_xor_sync(u32, T value, int mask) { return emulator::exchange(value, threadIdx.x ^ mask); }

inline u32 __byte_perm(u32 low, u32 high, u32 selectors) {
    u32 picked = 0;
    for (int i = 0; i < 4; i++) picked |= (((uint64_t)high << 32 | low) >> 8 * (selectors >> 4 * i & 7) & 0xff) << 8 * i;
    return picked;
}

inline u32 multiply_add_pairs(u32 pair, u32 factors, u32 terms) {
    auto half = [&](int shift) { return (u32)narrow(widen(pair >> shift) * widen(factors >> shift) + widen(terms >> shift)) << shift; };
    return half(0) | half(16);
}

inline u32 subtract_pairs(u32 from, u32 what) {
    return narrow(widen(from) - widen(what)) | (u32)narrow(widen(from >> 16) - widen(what >> 16)) << 16;
}

inline void mma(f32 (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
    const int lane = threadIdx.x % 32;
    const u32 given[6] = {a0, a1, a2, a3, b0, b1};
    std::memcpy(emulator::block->given[lane], given, sizeof given);
    emulator::block->wants_product = true;
    emulator::pause(emulator::State::AtWarp);
    for (int i = 0; i < 4; i++) c[i] += emulator::block->product[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
}
