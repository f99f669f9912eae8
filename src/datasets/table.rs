//! Tables as spreadsheets save them: any usual separator, a title above the header, empty rows.

use itertools::Itertools;

use super::{keyword, typed};
use crate::domain::{Result, ensure, fail};

const SEPARATORS: [u8; 4] = [b',', b';', b'\t', b'|'];

/// How far down the header may stand.
const MAX_ROWS_ABOVE_HEADER: usize = 50;

/// With no header to go by, more rows than this are no title.
const MAX_TITLE_ROWS: usize = 5;

/// A column, by the headings that mean it. The first is its proper name.
pub struct Column {
    pub headings: &'static [&'static str],
    pub required: bool,
}

impl Column {
    pub fn is(&self, heading: &str) -> bool {
        self.headings.contains(&keyword(heading).as_str())
    }
}

/// A row's trimmed cells, in the order of the columns asked for. An absent cell is empty.
pub struct Row<const N: usize> {
    /// Counted from 1, as an editor shows it.
    pub line: usize,
    pub cells: [String; N],
}

/// The rows that hold anything, each with the line that it starts on.
///
/// A CSV library would drop the quotes of a text that only begins with one, and let a quote left
/// open swallow rows. Here a cell is quoted only if its closing quote ends it.
fn records(mut text: &str, separator: u8) -> impl Iterator<Item = (usize, Vec<String>)> {
    let (separator, mut next_line) = (separator as char, 1);
    let rows = std::iter::from_fn(move || {
        let (row, line, mut cells) = (Some(text).filter(|text| !text.is_empty())?, next_line, Vec::new());
        loop {
            let plain = || text.split_at(text.find([separator, '\n']).unwrap_or(text.len()));
            let (cell, rest) = quoted(text, separator).unwrap_or_else(|| (plain().0.into(), plain().1));
            cells.push(typed(&cell));
            text = rest.get(1..).unwrap_or("");
            if !rest.starts_with(separator) {
                next_line += row[..row.len() - text.len()].matches('\n').count();
                return Some((line, cells));
            }
        }
    });
    rows.filter(|(_, cells)| cells.iter().any(|cell| !cell.is_empty()))
}

/// The quoted cell that `text` starts with, and what follows it.
fn quoted(text: &str, separator: char) -> Option<(String, &str)> {
    let padding = |c: char| c == ' ' && separator != ' ';
    let (inner, mut end) = (text.trim_start_matches(padding).strip_prefix('"')?, 0);
    loop {
        end += inner[end..].find('"')?;
        if !inner[end + 1..].starts_with('"') {
            break;
        }
        end += 2;
    }
    let rest = inner[end + 1..].trim_start_matches(padding);
    (rest.is_empty() || rest.starts_with([separator, '\n'])).then(|| (inner[..end].replace("\"\"", "\""), rest))
}

fn is_header(cells: &[String], columns: &[Column]) -> bool {
    columns.iter().all(|column| !column.required || cells.iter().any(|cell| column.is(cell)))
}

/// The separator, how many rows stand above the header, and the header.
fn find_header(text: &str, columns: &[Column]) -> Option<(u8, usize, Vec<String>)> {
    let found = SEPARATORS.iter().filter_map(|&separator| {
        let mut first_rows = records(text, separator).take(MAX_ROWS_ABOVE_HEADER);
        first_rows
            .find_position(|(_, cells)| is_header(cells, columns))
            .map(|(above, (_, header))| (separator, above, header))
    });
    found.min_by_key(|(_, above, _)| *above)
}

pub fn has_header(text: &str, columns: &[Column]) -> bool {
    find_header(text, columns).is_some()
}

/// Whether nothing but a title stands above the header, for headings that could also be data.
pub fn starts_with_header(text: &str, columns: &[Column]) -> bool {
    let is_title = |(_, cells): (usize, Vec<String>)| cells.iter().filter(|cell| !cell.is_empty()).count() == 1;
    find_header(text, columns).is_some_and(|(separator, above, _)| records(text, separator).take(above).all(is_title))
}

/// Reads two columns with no header, under whichever separator makes most rows pairs. A title above them is passed over.
pub fn read_pairs(text: &str) -> Result<Vec<Row<2>>> {
    let split = |separator: u8| {
        let filled = records(text, separator)
            .map(|(line, cells)| (line, cells.into_iter().filter(|cell| !cell.is_empty()).collect_vec()));
        filled.filter(|(_, cells)| !cells[0].starts_with('#') && !cells[0].starts_with("sep=")).collect_vec()
    };
    let tables = [b'\t', b',', b';', b'|', b' '].map(split);
    // Spaces separate only where nothing else does, since a word may hold one.
    let pairs = |(index, rows): &(usize, Vec<(usize, Vec<String>)>)| {
        let count = rows.iter().filter(|(_, cells)| cells.len() >= 2).count();
        if *index == SEPARATORS.len() { count.div_ceil(3) } else { count }
    };
    let rows = tables
        .into_iter()
        .enumerate()
        .min_by_key(|table| std::cmp::Reverse(pairs(table)))
        .map(|(_, rows)| rows)
        .unwrap_or_default();
    // A lone word above the pairs could as well be a pair that lost its other half.
    let title = rows.iter().take_while(|(_, cells)| cells.len() == 1 && cells[0].contains([' ', ':'])).count();
    let pair = |(line, cells): (usize, Vec<String>)| match cells.try_into() {
        Ok(cells) => Ok(Row { line, cells }),
        Err(cells) => fail!(
            BadDataset,
            "row {line} has {} cells where a pair has 2; separate the two with a tab, or head their columns `first` and `second`",
            Vec::<String>::len(&cells)
        ),
    };
    rows.into_iter().skip(if title < MAX_TITLE_ROWS { title } else { 0 }).map(pair).collect()
}

/// Reads the rows under the first header that has every required column.
pub fn read<const N: usize>(text: &str, columns: &[Column; N]) -> Result<Vec<Row<N>>> {
    let Some((separator, above, header)) = find_header(text, columns) else {
        let required = columns.iter().filter(|column| column.required).map(|column| column.headings[0]).join(", ");
        fail!(BadDataset, "no header row was found; the table needs the columns {required}")
    };
    let mut places = [None; N];
    for (place, column) in places.iter_mut().zip(columns) {
        // The proper name wins over a synonym, which may then be some other column.
        let rank = |&at: &usize| column.headings.iter().position(|heading| *heading == keyword(&header[at]));
        let best = header.iter().positions(|heading| column.is(heading)).min_set_by_key(rank);
        ensure!(best.len() <= 1, BadDataset, "the header has two {} columns", column.headings[0]);
        *place = best.first().copied();
    }
    let named = header.iter().rposition(|heading| !heading.is_empty()).map_or(0, |last| last + 1);
    let mut rows = Vec::new();
    for (line, cells) in records(text, separator).skip(above + 1) {
        ensure!(
            cells.iter().skip(named).all(String::is_empty),
            BadDataset,
            "row {line} has more cells than the header; put quotes around a text that holds {:?}",
            separator as char
        );
        if !is_header(&cells, columns) {
            rows.push(Row {
                line,
                cells: places.map(|place| place.and_then(|at| cells.get(at)).cloned().unwrap_or_default()),
            });
        }
    }
    Ok(rows)
}
