//! The parsers and checksums, held against `etherparse`.
