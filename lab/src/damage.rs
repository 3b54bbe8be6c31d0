//! Random input for parsers. `CAUSEWAY_SEED` and `CAUSEWAY_CASES` choose other cases, and more of them.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

pub use fastrand::Rng;

/// Values at the edges of what a number, an address, a time or a name may be, and the signs that structure text.
const WORDS: &str = "0 -1 1e99 0.5 255 256 65535 65536 4294967296 18446744073709551615 null true [] {} '' \"\" * ? / :: \
    0.0.0.0 0.0.0.0/0 ::/0 ::ffff:1.2.3.4 255.255.255.255 224.0.0.1 127.0.0.1 10.0.0.1/33 9-1 0s 99999999999d é \u{202e} \
    &a *a <<: --- ! % , - : # | None TCP SCTP Local LoadBalancer NodePort";

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

/// Gives `check` many inputs from `make`, and shows the one at which it panics.
pub fn try_inputs(mut make: impl FnMut(&mut Rng) -> Vec<u8>, mut check: impl FnMut(&[u8])) {
    let mut rng = Rng::with_seed(setting("CAUSEWAY_SEED", 1));
    for _ in 0..2 * setting("CAUSEWAY_CASES", 256) {
        let input = make(&mut rng);
        assert!(catch_unwind(AssertUnwindSafe(|| check(&input))).is_ok(), "the input was: {}", input.escape_ascii());
    }
}

/// Gives `check` damaged copies of the samples. It says whether it could use one, and some must be usable.
pub fn try_damaged(samples: &[impl AsRef<[u8]>], mut check: impl FnMut(&[u8]) -> bool) {
    let (pick, mut used) = (|rng: &mut Rng| samples[rng.usize(..samples.len())].as_ref(), 0);
    let make = |rng: &mut Rng| {
        let mut bytes = pick(rng).to_vec();
        for _ in 0..rng.usize(1..4) {
            let other = pick(rng);
            damage(&mut bytes, other, rng);
        }
        bytes
    };
    try_inputs(make, |input| used += usize::from(check(input)));
    assert!(used > 0, "every input was refused, so only the first steps were tried");
}

/// The run of bytes around a random one, up to the nearest that `ends` it on each side.
fn span(bytes: &[u8], ends: fn(&u8) -> bool, rng: &mut Rng) -> Range<usize> {
    let at = rng.usize(..=bytes.len());
    let end = bytes[at..].iter().position(ends).map_or(bytes.len(), |after| at + after);
    bytes[..at].iter().rposition(ends).map_or(0, |before| before + 1)..end
}

fn damage(bytes: &mut Vec<u8>, other: &[u8], rng: &mut Rng) {
    let ends_word: fn(&u8) -> bool = |byte| !byte.is_ascii_graphic() || b",[]{}\"'".contains(byte);
    let ends_line: fn(&u8) -> bool = |&byte| byte == b'\n';
    let (at, word, line) = (rng.usize(..=bytes.len()), span(bytes, ends_word, rng), span(bytes, ends_line, rng));
    let some = at..bytes.len().min(at + (1 << rng.u8(..3)));
    let (place, new) = match rng.u8(..12) {
        0 => (at..bytes.len(), Vec::new()),
        1 => (some, Vec::new()),
        2 => (at..at, vec![rng.u8(..)]),
        3 => (some.clone(), some.map(|_| rng.u8(..)).collect()),
        4 => (some.clone(), vec![[0, 1, 0x7f, 0x80, 0xff][rng.usize(..5)]; some.len()]),
        5 => (line, Vec::new()),
        6 => (line.start..line.start, [&other[span(other, ends_line, rng)], b"\n"].concat()),
        7 | 8 => (word, other[span(other, ends_word, rng)].into()),
        _ => (word, rng.choice(Vec::from_iter(WORDS.split(' '))).unwrap_or_default().into()),
    };
    bytes.splice(place, new);
}
