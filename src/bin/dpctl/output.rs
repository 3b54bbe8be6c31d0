//! Standard output: text or JSON, colour only on a terminal, and no control character from anybody's data.

use std::fmt::Display;
use std::io::{self, BufWriter, IsTerminal, Write};

use causeway_control::printable;
use clap::ValueEnum;
use clap::builder::styling::{AnsiColor, Style};
use serde::Serialize;

pub const PLAIN: Style = Style::new();
pub const BOLD: Style = Style::new().bold();
pub const GOOD: Style = AnsiColor::Green.on_default();
pub const DOUBTFUL: Style = AnsiColor::Yellow.on_default();
pub const BAD: Style = AnsiColor::Red.on_default();

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Text,
    Json,
}

/// Buffered standard output. Text goes through [`Output::line`] or [`Output::parts`], which make it printable.
pub struct Output {
    sink: BufWriter<Box<dyn Write>>,
    pub is_json: bool,
    pub is_terminal: bool,
    pub has_colour: bool,
}

impl Output {
    pub fn new(format: Format) -> Self {
        let is_terminal = io::stdout().is_terminal();
        let has_colour = is_terminal
            && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
            && std::env::var_os("TERM").is_none_or(|name| name != "dumb");
        Self { sink: BufWriter::new(Box::new(io::stdout())), is_json: format == Format::Json, is_terminal, has_colour }
    }

    /// Leaves standard output to a capture.
    pub fn move_to_standard_error(&mut self) {
        self.sink = BufWriter::new(Box::new(io::stderr()));
    }

    pub fn line(&mut self, text: impl Display) -> io::Result<()> {
        self.parts(&[(PLAIN, &text.to_string())])
    }

    /// One line in several styles.
    pub fn parts(&mut self, parts: &[(Style, &str)]) -> io::Result<()> {
        for &(style, text) in parts {
            let style = if self.has_colour { style } else { PLAIN };
            write!(self.sink, "{style}{}{style:#}", printable(text))?;
        }
        writeln!(self.sink)
    }

    /// One line of a list of named values.
    pub fn field(&mut self, name: &str, style: Style, value: impl Display) -> io::Result<()> {
        self.parts(&[(BOLD, &format!("{name:<11} ")), (style, &value.to_string())])
    }

    /// One indented document.
    pub fn json(&mut self, value: &impl Serialize) -> io::Result<()> {
        serde_json::to_writer_pretty(&mut self.sink, value)?;
        writeln!(self.sink)
    }

    /// One document on one line, for a stream that has no end.
    pub fn json_line(&mut self, value: &impl Serialize) -> io::Result<()> {
        serde_json::to_writer(&mut self.sink, value)?;
        writeln!(self.sink)
    }
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.sink.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.sink.flush()
    }
}

/// Says something beside the output, on standard error.
pub fn note(text: impl Display) {
    let _ = writeln!(io::stderr(), "dpctl: {}", printable(&text.to_string()));
}
