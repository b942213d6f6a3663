// What the emulated libraries and the kernels that they compile have in common.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <string>

// An address is an allocation's number, and below it an offset. So even a far stray stays with its own allocation.
constexpr int OFFSET_BITS = 40;
constexpr uint64_t MOST_ALLOCATIONS = 1 << 20;

struct Allocation {
    char* bytes;
    uint64_t len;
    int gpu;
};

// The result is null unless the whole range lies in one allocation on this GPU.
inline char* resolve(const Allocation* allocations, int gpu, uint64_t address, uint64_t len) {
    const Allocation& it = allocations[(address >> OFFSET_BITS) % MOST_ALLOCATIONS];
    const uint64_t offset = address & ((1ull << OFFSET_BITS) - 1);
    return it.bytes && it.gpu == gpu && offset + len <= it.len ? it.bytes + offset : nullptr;
}

struct Launch {
    unsigned grid[3], threads;
    const void* arguments;
    const Allocation* allocations;
    int gpu, planted_fault;
};

struct Kernel {
    const char* name;
    size_t argument_bytes;
    unsigned most_threads;
    // Returns what went wrong, or null.
    const char* (*run)(const Launch&);
};

template <class To, class From> To same_bits(From from) {
    To to;
    static_assert(sizeof to == sizeof from);
    std::memcpy(&to, &from, sizeof to);
    return to;
}

inline float widen(uint16_t half) {
    const uint32_t bits = (half & 0x7fffu) << 13;
    const float size = (half & 0x7c00) == 0x7c00 ? same_bits<float>(bits | 0x7f800000) : same_bits<float>(bits) * 0x1p112f;
    return half & 0x8000 ? -size : size;
}

// Rounds to the nearest f16, ties to even.
inline uint16_t narrow(float value) {
    const uint32_t sign = same_bits<uint32_t>(value) >> 16 & 0x8000, bits = same_bits<uint32_t>(std::fabs(value));
    if (std::isnan(value)) return 0x7fff;
    if (std::fabs(value) >= 65520) return sign | 0x7c00;
    if (std::fabs(value) < 0x1p-14f) return sign | (uint32_t)std::nearbyint(std::fabs(value) * 0x1p24f);
    return sign | (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
}
