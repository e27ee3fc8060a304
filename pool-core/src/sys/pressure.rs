//! Whether the machine, or a cgroup that the process is in, is near its memory limit.

#![forbid(unsafe_code)]

use std::fs;
use std::path::Path;

/// Always false where Linux's files are missing.
pub(crate) fn is_under_memory_pressure() -> bool {
    detect_pressure(Path::new("/"))
}

/// Where one version of cgroups keeps its counters.
struct Hierarchy {
    /// As `/proc/self/cgroup` names it.
    controller: &'static str,
    mount: &'static str,
    limits: &'static [&'static str],
    usage: &'static str,
    /// The lines of `memory.stat` that count file pages, which the kernel can reclaim.
    reclaimable: [&'static str; 2],
}

const HIERARCHIES: [Hierarchy; 2] = [
    Hierarchy {
        controller: "",
        mount: "sys/fs/cgroup",
        limits: &["memory.max", "memory.high"],
        usage: "memory.current",
        reclaimable: ["inactive_file", "active_file"],
    },
    Hierarchy {
        controller: "memory",
        mount: "sys/fs/cgroup/memory",
        limits: &["memory.limit_in_bytes"],
        usage: "memory.usage_in_bytes",
        reclaimable: ["total_inactive_file", "total_active_file"],
    },
];

fn detect_pressure(root: &Path) -> bool {
    let machine = read_or_empty(&root.join("proc/meminfo"));
    let parse_kib = |key| Some(parse_field(&machine, key)? << 10);
    if parse_kib("MemTotal:")
        .zip(parse_kib("MemAvailable:"))
        .is_some_and(|(total, available)| is_near_limit(total, available))
    {
        return true;
    }
    read_or_empty(&root.join("proc/self/cgroup")).lines().any(|line| {
        let mut parts = line.splitn(3, ':').skip(1);
        let (controllers, group) = (parts.next().unwrap_or("?"), parts.next().unwrap_or_default());
        let is_listed = |hierarchy: &&Hierarchy| {
            controllers.split(',').any(|name| name == hierarchy.controller)
        };
        // Every ancestor's limit applies. In a container the last one is the container's own group.
        HIERARCHIES.iter().filter(is_listed).any(|hierarchy| {
            let mut groups = Path::new(group.trim_start_matches('/')).ancestors();
            groups.any(|group| {
                hierarchy.is_near_limit(&root.join(hierarchy.mount).join(group)) == Some(true)
            })
        })
    })
}

impl Hierarchy {
    fn is_near_limit(&self, directory: &Path) -> Option<bool> {
        let read_number =
            |name: &str| read_or_empty(&directory.join(name)).trim().parse::<u64>().ok();
        let limit = self.limits.iter().filter_map(|name| read_number(name)).min()?;
        let available = limit.saturating_sub(read_number(self.usage)?);
        let reclaimable = || {
            let stat = read_or_empty(&directory.join("memory.stat"));
            self.reclaimable.iter().filter_map(|key| parse_field(&stat, key)).sum::<u64>()
        };
        Some(is_near_limit(limit, available) && is_near_limit(limit, available + reclaimable()))
    }
}

/// Less than a tenth is available, and less than 2 GiB.
fn is_near_limit(limit: u64, available: u64) -> bool {
    available < (limit / 10).min(2 << 30)
}

fn read_or_empty(path: &Path) -> std::string::String {
    fs::read_to_string(path).unwrap_or_default()
}

fn parse_field(text: &str, key: &str) -> Option<u64> {
    text.split_whitespace().skip_while(|&word| word != key).nth(1)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn detect_pressure_in(files: &[(&str, &str)]) -> bool {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        detect_pressure(root.path())
    }

    #[test]
    fn pressure_starts_below_ten_percent_available() {
        let detect_with = |text| detect_pressure_in(&[("proc/meminfo", text)]);
        assert!(detect_with("MemTotal: 1000 kB\nMemFree: 500 kB\nMemAvailable: 99 kB\n"));
        assert!(!detect_with("MemTotal: 1000 kB\nMemFree: 5 kB\nMemAvailable: 101 kB\n"));
        assert!(!detect_with(""));
    }

    #[test]
    fn an_ancestors_limit_counts_and_file_pages_do_not() {
        let detect_with = |stat| {
            detect_pressure_in(&[
                ("proc/self/cgroup", "0::/pod/app\n"),
                ("sys/fs/cgroup/pod/app/memory.max", "max\n"),
                ("sys/fs/cgroup/pod/memory.max", "1000\n"),
                ("sys/fs/cgroup/pod/memory.current", "990\n"),
                ("sys/fs/cgroup/pod/memory.stat", stat),
            ])
        };
        assert!(detect_with("anon 950\ninactive_file 20\nactive_file 20\n"));
        assert!(!detect_with("anon 790\ninactive_file 180\nactive_file 20\n"));
    }

    #[test]
    fn cgroup_v1_limits_are_read_at_the_mount_root() {
        let detect_with = |usage| {
            detect_pressure_in(&[
                ("proc/self/cgroup", "5:cpu,cpuacct:/docker/1\n4:memory:/docker/1\n"),
                ("sys/fs/cgroup/memory/memory.limit_in_bytes", "1000\n"),
                ("sys/fs/cgroup/memory/memory.usage_in_bytes", usage),
            ])
        };
        assert!(detect_with("950\n") && !detect_with("850\n"));
    }
}
