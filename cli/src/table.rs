//! Plain-text tables.

use std::io::Write;

/// Writes `rows` as a table, with the last column right-aligned and the others left-aligned.
pub fn table<const N: usize>(out: &mut impl Write, rows: &[[String; N]]) -> std::io::Result<()> {
    let widths: [usize; N] = std::array::from_fn(|column| rows.iter().map(|row| row[column].len()).max().unwrap_or(0));
    for row in rows {
        for (cell, width) in row.iter().zip(widths).take(N - 1) {
            write!(out, "{cell:width$}  ")?;
        }
        writeln!(out, "{:>1$}", row[N - 1], widths[N - 1])?;
    }
    Ok(())
}
