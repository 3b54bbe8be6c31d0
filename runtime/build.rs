//! Compiles the steering programs, which are embedded in the binary. Rust has no stable BPF target.

use std::env;
use std::path::Path;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=bpf");
    println!("cargo::rerun-if-env-changed=CLANG");
    let variable = |name: &str| env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"));
    assert_eq!(variable("CARGO_CFG_TARGET_ENDIAN"), "little", "Causeway needs a little-endian machine");
    let clang = env::var("CLANG").unwrap_or_else(|_| "clang".into());
    let status = Command::new(&clang)
        .args(["-target", "bpfel", "-mcpu=v3", "-O2", "-g", "-Wall", "-Werror", "-fdebug-compilation-dir=."])
        // Debian keeps <asm/types.h> here, and clang looks there only for its own machine.
        .arg(format!("-idirafter/usr/include/{}-linux-gnu", variable("CARGO_CFG_TARGET_ARCH")))
        .args(["-c", "bpf/steering.c", "-o"])
        .arg(Path::new(&variable("OUT_DIR")).join("steering.o"))
        .status()
        .unwrap_or_else(|error| panic!("cannot run {clang}: {error}; install clang, or name it in CLANG"));
    assert!(status.success(), "{clang} could not compile bpf/steering.c");
}
