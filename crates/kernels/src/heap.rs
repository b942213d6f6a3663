//! Keeps a long-lived process from holding on to memory that it has freed. It is here because the calls are `unsafe`.
//!
//! Once glibc has seen a large block freed, it serves later ones from its arenas and stops shrinking those. Each
//! thread's arena then keeps the most that it ever held, so resident memory creeps up for as long as rare bursts come.

/// Has large blocks mapped and unmapped one by one, and the arenas' free pages given back every few seconds.
/// It does nothing if the process already has several threads, or another C library.
pub fn keep_heap_lean() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        use std::ffi::c_int;
        use std::time::Duration;
        use std::{fs, thread};

        const M_MMAP_THRESHOLD: c_int = -3;
        const LARGE_BLOCK_BYTES: c_int = 512 << 10;
        const TRIM_INTERVAL: Duration = Duration::from_secs(5);

        unsafe extern "C" {
            fn mallopt(parameter: c_int, value: c_int) -> c_int;
            fn malloc_trim(pad: usize) -> c_int;
        }

        if !fs::read_dir("/proc/self/task").is_ok_and(|threads| threads.count() == 1) {
            return;
        }
        // SAFETY: no other thread is there to allocate meanwhile.
        unsafe { mallopt(M_MMAP_THRESHOLD, LARGE_BLOCK_BYTES) };
        _ = thread::Builder::new().name("heap".to_owned()).spawn(|| {
            loop {
                thread::sleep(TRIM_INTERVAL);
                // SAFETY: it takes each arena's lock, and touches only free blocks.
                unsafe { malloc_trim(0) };
            }
        });
    }
}
