//! Compiles the steering programs, which are embedded in the binary, with a header made from the dataplane's layout.
//! Rust has no stable BPF target. With the feature `dpdk` it also compiles the shim for that, and links DPDK.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

#[expect(dead_code, reason = "only its list of numbers is needed here")]
#[path = "../dataplane/src/layout.rs"]
mod layout;

fn main() {
    println!("cargo::rerun-if-changed=bpf");
    println!("cargo::rerun-if-env-changed=CLANG");
    let variable = |name: &str| env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"));
    assert_eq!(variable("CARGO_CFG_TARGET_ENDIAN"), "little", "Causeway needs a little-endian machine");
    let out = PathBuf::from(variable("OUT_DIR"));
    let header: String = layout::ALL.iter().map(|(name, value)| format!("#define {name} {value:#x}\n")).collect();
    fs::write(out.join("layout.h"), header).expect("OUT_DIR can be written");
    let clang = env::var("CLANG").unwrap_or_else(|_| "clang".into());
    let status = Command::new(&clang)
        .args(["-target", "bpfel", "-mcpu=v3", "-O2", "-g", "-Wall", "-Werror", "-fdebug-compilation-dir=."])
        // Debian keeps <asm/types.h> here, and clang looks there only for its own machine.
        .arg(format!("-idirafter/usr/include/{}-linux-gnu", variable("CARGO_CFG_TARGET_ARCH")))
        .arg(format!("-I{}", out.display()))
        .arg(format!("-DLOADS_MAY_PASS={}", u8::from(variable("CARGO_CFG_TARGET_ARCH") != "x86_64")))
        .args(["-c", "bpf/steering.c", "-o"])
        .arg(out.join("steering.o"))
        .status()
        .unwrap_or_else(|error| panic!("cannot run {clang}: {error}; install clang, or name it in CLANG"));
    assert!(status.success(), "{clang} could not compile bpf/steering.c");
    #[cfg(feature = "dpdk")]
    link_dpdk();
}

/// DPDK's headers need all of its compiler flags, of which the `pkg-config` crate gives only some.
#[cfg(feature = "dpdk")]
fn link_dpdk() {
    const SHIM: &str = "src/port/dpdk/shim.c";
    println!("cargo::rerun-if-changed=src/port/dpdk");
    let ask = |question: &str| match Command::new("pkg-config").args([question, "libdpdk"]).output() {
        Ok(answer) if answer.status.success() => String::from_utf8_lossy(&answer.stdout).into_owned(),
        _ => panic!("the feature `dpdk` needs DPDK 22.11 or later; install libdpdk-dev and pkg-config"),
    };
    let mut shim = cc::Build::new();
    shim.file(SHIM)
        .opt_level(2)
        .flag("-Wno-unused-parameter")
        .flags(ask("--cflags").split_whitespace())
        .compile("shim");
    println!("cargo::rustc-link-search={}", ask("--variable=libdir").trim());
    ["eal", "ethdev", "mbuf", "mempool"].iter().for_each(|library| println!("cargo::rustc-link-lib=rte_{library}"));
    // Later releases have their log in a library of its own.
    if ask("--libs").contains("-lrte_log ") {
        println!("cargo::rustc-link-lib=rte_log");
    }
}
