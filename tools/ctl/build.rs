//! Tells `src/library.rs` where cargo will have put the preloaded library by the time it compiles.

use std::path::PathBuf;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(carries_library)");
    let out = PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets it"));
    // Stable cargo names no dependency's files. Should it lay them out otherwise, rocecc still builds.
    let deps = out.ancestors().nth(3).map(|profile| profile.join("deps")).filter(|it| it.is_dir());
    if let Some(deps) = deps {
        let library = deps.join("librocecc_verbs.so").display().to_string();
        let escaped = library.replace('\\', r"\\").replace('"', "\\\"");
        println!("cargo::rustc-cfg=carries_library");
        println!(
            "cargo::rustc-env=LIBRARY_IN_ASSEMBLY={}",
            escaped.replace('{', "{{").replace('}', "}}")
        );
    }
}
