//! What is wrong with a file, and where.

use std::fmt;
use std::path::{Path, PathBuf};

/// A config or manifest that cannot be used. It prints as one line: `file:line: thing, cause, remedy`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConfigError {
    pub path: PathBuf,
    /// `None` if the fault lies with the file as a whole.
    pub line: Option<u32>,
    pub message: String,
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&printable(&self.path.to_string_lossy()))?;
        if let Some(line) = self.line {
            write!(f, ":{line}")?;
        }
        write!(f, ": {}", printable(&self.message))
    }
}

impl std::error::Error for ConfigError {}

/// A fault in a text whose file is not known yet.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub(crate) struct Fault {
    pub line: Option<u32>,
    pub message: String,
}

impl Fault {
    pub fn at(line: u32, message: impl Into<String>) -> Self {
        Self { line: Some(line), message: message.into() }
    }

    pub fn anywhere(message: impl Into<String>) -> Self {
        Self { line: None, message: message.into() }
    }

    /// Points out a no-break space on the faulty line: text pasted from a web page has them, and no editor shows it.
    pub fn seen_in(mut self, text: &str) -> Self {
        let line = self.line.and_then(|line| text.lines().nth(line.checked_sub(1)? as usize));
        if line.is_some_and(|line| line.contains('\u{a0}')) {
            self.message += " (the line holds a no-break space; type a plain one)";
        }
        self
    }

    pub fn in_file(self, path: &Path) -> ConfigError {
        ConfigError { path: path.to_owned(), line: self.line, message: self.message }
    }
}

/// Somebody else's text on one line, with nothing in it that a terminal would obey or that turns the text round.
pub fn printable(text: &str) -> String {
    let mut line = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control()
            || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
        {
            line.extend(c.escape_default());
        } else {
            line.push(c);
        }
    }
    line
}

/// Somebody else's text in quotes: escaped, and cut short enough for a message.
pub(crate) fn quoted(text: &str) -> String {
    match text.char_indices().nth(80) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

/// How many typing errors a word may have and still be taken for `known`.
pub(crate) fn most_slips(known: &str) -> usize {
    if known.len() < 7 { 1 } else { 2 }
}

/// The known word that `word` is most likely a misspelling of.
pub(crate) fn likely_meant<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let plain = |text: &str| text.chars().take(80).filter(|c| !"-_".contains(*c)).collect::<String>().to_lowercase();
    let word = plain(word);
    known
        .into_iter()
        .map(|candidate| (strsim::osa_distance(&word, &plain(candidate)), candidate))
        .filter(|&(distance, candidate)| distance <= most_slips(candidate))
        .min()
        .map(|(_, candidate)| candidate)
}
