//! How much more memory Linux would let this process write to.

use std::path::Path;

/// A version of control groups: its mount, its limit's and its usage's files, and the prefix of its statistics.
const VERSIONS: [[&str; 4]; 2] = [
    ["sys/fs/cgroup", "memory.max", "memory.current", ""],
    ["sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"],
];

/// The least that the machine, the process's control groups and its resource limits leave. `None` on other systems.
pub(crate) fn available() -> Option<usize> {
    cfg!(any(target_os = "linux", target_os = "android")).then(|| under(Path::new("/")))?
}

fn under(root: &Path) -> Option<usize> {
    let [machine, limits, status, groups] =
        ["meminfo", "self/limits", "self/status", "self/cgroup"].map(|name| read(&root.join("proc"), name));
    let kibibytes = |text: &str, key: &str| number_after(text, key).map(|count| count << 10);
    let free = kibibytes(&machine, "MemAvailable:").map(|free| free + kibibytes(&machine, "SwapFree:").unwrap_or(0));
    let below = |limit, used| Some(number_after(&limits, limit)?.saturating_sub(kibibytes(&status, used)?));
    let own = [free, below("Max address space", "VmSize:"), below("Max data size", "VmData:")];
    let least = own.into_iter().flatten().chain(groups.lines().filter_map(|line| in_group(root, line))).min()?;
    Some(least.min(isize::MAX as u64) as usize)
}

/// `line` is `number:controllers:path`. A container sees its own group as the mount's top, which is tried last.
fn in_group(root: &Path, line: &str) -> Option<u64> {
    let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
    let [mount, limit, usage, prefix] = match controllers {
        "" => VERSIONS[0],
        _ => controllers.split(',').any(|name| name == "memory").then_some(VERSIONS[1])?,
    };
    let left = |group: &Path| {
        let folder = root.join(mount).join(group);
        // The first version writes "no limit" as a huge number.
        let limit = number_after(&read(&folder, limit), "").filter(|&limit| limit < 1 << 62)?;
        let (usage, statistics) = (number_after(&read(&folder, usage), "")?, read(&folder, "memory.stat"));
        // Cached files count as usage, but give way.
        let cached = ["active_file ", "inactive_file "].map(|key| number_after(&statistics, &format!("{prefix}{key}")));
        Some(limit.saturating_sub(usage.saturating_sub(cached.into_iter().flatten().sum())))
    };
    Path::new(path).ancestors().filter_map(left).min()
}

fn read(folder: &Path, name: &str) -> String {
    std::fs::read_to_string(folder.join(name)).unwrap_or_default()
}

fn number_after(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(key))?.split_whitespace().next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn room_with(files: &[(&str, &str)]) -> Option<usize> {
        let root = tempfile::tempdir().unwrap();
        let machine = ("proc/meminfo", "MemTotal:  9000 kB\nMemAvailable:  900 kB\nSwapFree:  100 kB\n");
        for (name, text) in [&machine].into_iter().chain(files) {
            std::fs::create_dir_all(root.path().join(name).parent().unwrap()).unwrap();
            std::fs::write(root.path().join(name), text).unwrap();
        }
        under(root.path())
    }

    #[test]
    fn the_machine_and_resource_limits() {
        assert_eq!(room_with(&[]), Some(1000 << 10));
        let limits = "Max data size    unlimited  unlimited  bytes\nMax address space    8192  unlimited  bytes\n";
        assert_eq!(room_with(&[("proc/self/limits", limits), ("proc/self/status", "VmSize:\t 3 kB\n")]), Some(5120));
    }

    #[test]
    fn a_parent_group_of_the_second_version() {
        let files = [
            ("proc/self/cgroup", "0::/pod/worker\n"),
            ("sys/fs/cgroup/pod/worker/memory.max", "max\n"),
            ("sys/fs/cgroup/pod/memory.max", "5000\n"),
            ("sys/fs/cgroup/pod/memory.current", "4500\n"),
            ("sys/fs/cgroup/pod/memory.stat", "anon 1500\ninactive_file 2000\nactive_file 1000\n"),
        ];
        assert_eq!(room_with(&files), Some(3500));
    }

    #[test]
    fn a_container_of_the_first_version() {
        let files = [
            ("proc/self/cgroup", "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n0::/\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "4500\n"),
            ("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 700\ntotal_active_file 0\n"),
        ];
        assert_eq!(room_with(&files), Some(1200));
    }
}
