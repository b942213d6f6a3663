//! The memory that the machine has free, within the limit of the container.

use std::fs;
use std::path::Path;

/// Returns the free bytes, or `None` where the system does not say.
pub(crate) fn available() -> Option<usize> {
    available_under(Path::new("/"))
}

fn available_under(root: &Path) -> Option<usize> {
    let read = |path: &str| fs::read_to_string(root.join(path)).ok();
    let free = read("proc/meminfo").and_then(|text| {
        let kibibytes = text.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?.split_whitespace().next()?;
        Some(kibibytes.parse::<usize>().ok()? << 10)
    });
    // Any of the process's control groups (v2), or the container's own (v1), may set a limit.
    let groups = read("proc/self/cgroup").unwrap_or_default();
    let group = Path::new(groups.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or_default());
    let v2 = group.ancestors().map(|group| (format!("sys/fs/cgroup/{}", group.display()), "memory.max", "anon "));
    let v1 = ("sys/fs/cgroup/memory".to_owned(), "memory.limit_in_bytes", "total_rss ");
    let left = |(folder, limit, usage): (String, &str, &str)| {
        let limit: usize = read(&format!("{folder}/{limit}"))?.trim().parse().ok()?;
        // The page cache also counts against the limit, but gives way.
        let stats = read(&format!("{folder}/memory.stat")).unwrap_or_default();
        Some(limit.saturating_sub(stats.lines().find_map(|line| line.strip_prefix(usage)?.parse().ok()).unwrap_or(0)))
    };
    v2.chain([v1]).filter_map(left).chain(free).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_containers_limit_wins_over_the_machines_memory() {
        let root = tempfile::tempdir().unwrap();
        let write = |path: &str, text: &str| {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        };
        write("proc/meminfo", "MemTotal: 9000 kB\nMemAvailable:    8000 kB\n");
        write("proc/self/cgroup", "0::/pod/app\n");
        write("sys/fs/cgroup/pod/app/memory.max", "max\n");
        assert_eq!(available_under(root.path()), Some(8000 * 1024));
        write("sys/fs/cgroup/pod/memory.max", "5000\n");
        assert_eq!(available_under(root.path()), Some(5000));
        write("sys/fs/cgroup/pod/memory.stat", "file 3000\nanon 1000\n");
        assert_eq!(available_under(root.path()), Some(4000));
    }
}
