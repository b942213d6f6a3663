// What the emulated cuBLAS, NCCL and NVRTC use of the emulated driver.
#pragma once

#include <functional>
#include <vector>

#include "machine.h"

enum Status : int { SUCCESS, INVALID_VALUE, OUT_OF_MEMORY, NO_DEVICE = 100, INVALID_CONTEXT = 201, NOT_FOUND = 500, FAULT = 700, CAPTURING = 900 };

typedef std::function<Status()> Work;

// Work waits here until the host waits for it, so a host that forgets to reads stale results.
struct Stream {
    int gpu;
    bool is_capturing = false;
    std::vector<Work> queued, captured;
};

// Refuses unless the stream's context is this thread's.
Status enqueue(Stream* stream, Work work);
// Returns the current GPU, or -1 if this thread has no context.
int current_gpu();
// Says why, and makes every later call on that GPU fail.
Status fault(int gpu, const std::string& cause);
char* bytes_at(int gpu, uint64_t address, uint64_t len);
// A file beside this library.
std::string own_file(const std::string& name);
bool has_file(const std::string& name);
// Adds a line to the file `report`, if there is one and the stream is not capturing.
void report(const Stream* stream, const std::string& line);
