//! Interface names with wildcards: `*` for any run of characters, `?` for one.

pub(crate) fn is_pattern(name: &str) -> bool {
    name.contains(['*', '?'])
}

/// Whether `name` fits `pattern`. A pattern with no wildcard fits only itself.
pub fn name_matches(pattern: &str, name: &str) -> bool {
    let (pattern, name) = (pattern.as_bytes(), name.as_bytes());
    let (mut p, mut n) = (0, 0);
    // Only the latest star ever needs to take more, which keeps this quadratic at worst.
    let mut star = None;
    while n < name.len() {
        match pattern.get(p) {
            Some(b'*') => {
                p += 1;
                star = Some((p, n));
            }
            Some(&c) if c == b'?' || c == name[n] => (p, n) = (p + 1, n + 1),
            _ => {
                let Some((after, taken)) = star else { return false };
                (p, n) = (after, taken + 1);
                star = Some((p, n));
            }
        }
    }
    pattern[p..].iter().all(|&c| c == b'*')
}
