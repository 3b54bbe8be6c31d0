//! Aligned columns under a bold heading.

use std::io;

use causeway_control::printable;
use comfy_table::{CellAlignment, presets};

use crate::output::{BOLD, Output, PLAIN};

/// Prints a table, or nothing if it has no rows. A heading that starts with `>` marks a column of numbers.
pub fn print<const N: usize>(
    out: &mut Output,
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> io::Result<()> {
    let mut table = comfy_table::Table::new();
    table.load_style(presets::NOTHING).set_header(headings.map(|heading| heading.trim_start_matches('>')));
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| printable(&cell))));
    if table.is_empty() {
        return Ok(());
    }
    for (column, heading) in table.column_iter_mut().zip(headings) {
        column.set_padding((0, 2));
        if heading.starts_with('>') {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    let mut lines = table.lines().enumerate();
    lines.try_for_each(|(index, line)| out.parts(&[(if index == 0 { BOLD } else { PLAIN }, line.trim_end())]))
}

/// The same after an empty line, which is left out with the table.
pub fn print_section<const N: usize>(
    out: &mut Output,
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> io::Result<()> {
    let mut rows = rows.into_iter().peekable();
    if rows.peek().is_some() {
        out.line("")?;
    }
    print(out, headings, rows)
}
