//! A SPANK plug-in that preloads the pacing library into every task that can load it.
//!
//! A task prolog cannot do this safely: Pyxis runs it inside the container, and Slurm fails the task
//! if the image lacks the script or a shell. A plug-in is in memory before the container is entered.

// It needs symbols that only Slurm's programs have.
#[cfg(not(test))]
mod spank;

const LIBRARY: &str = "/usr/lib/rocecc/librocecc_verbs.so";

/// A task's `LD_PRELOAD`, from the one that it inherited. Ours goes last, because a sanitizer insists
/// on being first. A step inherits it from its batch script, and its container may not have it.
fn preload_list(inherited: &str, can_load: bool) -> String {
    let mut list: Vec<&str> =
        inherited.split([':', ' ']).filter(|&it| !it.is_empty() && it != LIBRARY).collect();
    if can_load && !list.iter().any(|it| it.ends_with("librocecc_verbs.so")) {
        list.push(LIBRARY);
    }
    list.join(":")
}

/// The release of Slurm, as year and month, that has this major version of the API.
fn release_of(api: u32) -> (u32, u32) {
    match api {
        ..=35 => (20, 2),
        36 => (20, 11),
        37 => (21, 8),
        38 => (22, 5),
        39 => (23, 2),
        // Since then there is one every May and November.
        _ => (23 + (api - 39) / 2, if api.is_multiple_of(2) { 11 } else { 5 }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_library_is_listed_once_and_only_where_it_loads() {
        let after_libm = format!("libm.so.6:{LIBRARY}");
        assert_eq!(preload_list("", true), LIBRARY);
        assert_eq!(preload_list(&format!("{LIBRARY} libm.so.6"), true), after_libm);
        assert_eq!(preload_list(&after_libm, false), "libm.so.6");
        assert_eq!(preload_list("/opt/librocecc_verbs.so", true), "/opt/librocecc_verbs.so");
    }

    #[test]
    fn api_versions_give_slurms_releases() {
        let releases = [(22, 5), (23, 11), (24, 5), (24, 11), (25, 5), (25, 11)];
        assert_eq!([38, 40, 41, 42, 43, 44].map(release_of), releases);
    }
}
