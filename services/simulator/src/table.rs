//! Reads CSV as users and spreadsheets save it, and refuses what is ambiguous.

use std::{
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
};

use csv::{ReaderBuilder, StringRecord};

use flate2::read::MultiGzDecoder;

const LARGEST_FILE: u64 = 64 << 20;
/// Keeps every sum within 64 bits, and every quantity within what Kubernetes stores exactly.
const LARGEST_NUMBER: u64 = 1_000_000_000;
/// How far down the header may be, below titles and notes.
const HEADER_SEARCH_ROWS: usize = 20;

/// Why a file cannot be read.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each message documents its variant")]
pub enum Error {
    #[error("cannot read {}", path.display())]
    Read { path: PathBuf, source: io::Error },
    #[error("{}:{line}: {cause}", path.display())]
    Input { path: PathBuf, line: u64, cause: String },
}

/// The columns to read, in lower case. `a|b` is the column `a`, or `b` if the file has no `a`.
#[expect(missing_docs)]
pub struct Columns {
    pub required: &'static [&'static str],
    pub optional: &'static [&'static str],
}

/// One row below the header.
pub struct Row<'a> {
    /// The line on which it starts.
    pub line: u64,
    header: &'a [String],
    fields: &'a StringRecord,
}

/// A line number, and what is wrong there.
type LineError = (u64, String);

/// Converts each row of a file. There is at least one.
pub fn read<T>(
    path: &Path,
    columns: &Columns,
    convert: impl FnMut(&Row) -> Result<T, String>,
) -> Result<Vec<T>, Error> {
    let text = load(path).map_err(|source| Error::Read { path: path.to_owned(), source })?;
    parse(&text, columns, convert).map_err(|(line, cause)| Error::Input {
        path: path.to_owned(),
        line,
        cause,
    })
}

/// The file's text, with `\n` for line ends. Bytes that do not decode can only be in columns that are
/// ignored or in values that will be refused, so they are replaced.
fn load(path: &Path) -> io::Result<String> {
    let file = File::open(path)?;
    let is_gzipped = path.extension().is_some_and(|it| it.eq_ignore_ascii_case("gz"));
    let reader: Box<dyn Read> = if is_gzipped { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) };
    let mut bytes = Vec::new();
    reader.take(LARGEST_FILE + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > LARGEST_FILE {
        let limit = format!("it is over the limit of {} MiB; use fewer rows or columns", LARGEST_FILE >> 20);
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, limit));
    }

    // A byte-order mark overrides the encoding, and is removed.
    let (text, _, _) = encoding_rs::UTF_8.decode(&bytes);
    // A newline that `echo >>` appended to UTF-16 is half a character.
    let text = if bytes.ends_with(b"\n") { text.trim_end_matches('\u{fffd}') } else { &text };
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

fn parse<T>(
    text: &str,
    columns: &Columns,
    mut convert: impl FnMut(&Row) -> Result<T, String>,
) -> Result<Vec<T>, LineError> {
    let header = Header::find(text, columns)?;
    let mut rows = Vec::new();
    for record in records(text, header.delimiter) {
        let (line, fields) = record?;
        if line <= header.line {
            continue;
        }
        if fields.iter().skip(header.names.len()).any(|field| !clean(field).is_empty()) {
            let found = fields.len();
            let wanted = header.names.len();
            let cause = format!(
                "{found} fields, but the header has {wanted}; quote any value that holds a separator"
            );
            return Err((line, cause));
        }
        rows.push(
            convert(&Row { line, header: &header.names, fields: &fields }).map_err(|cause| (line, cause))?,
        );
    }
    if rows.is_empty() {
        return Err((header.line, "there are no rows below the header".into()));
    }
    Ok(rows)
}

/// The records that are not blank, each with the line on which it starts.
fn records(text: &str, delimiter: u8) -> impl Iterator<Item = Result<(u64, StringRecord), LineError>> {
    let mut reader = ReaderBuilder::new()
        .delimiter(delimiter)
        .has_headers(false)
        .flexible(true)
        .from_reader(text.as_bytes());
    std::iter::from_fn(move || {
        loop {
            let start = reader.position().clone();
            let mut fields = StringRecord::new();
            match reader.read_record(&mut fields) {
                Ok(true) => {}
                Ok(false) => return None,
                Err(error) => return Some(Err((start.line(), error.to_string()))),
            }
            let raw = text.get(start.byte() as usize..reader.position().byte() as usize).unwrap_or_default();
            // The reader's position is from before the empty lines that it skipped.
            let line = start.line() + raw.bytes().take_while(|&byte| byte == b'\n').count() as u64;
            // The reader would take all the rows that follow as part of one value.
            if fields.as_slice().contains('\n') && raw.matches('"').count() % 2 == 1 {
                return Some(Err((line, "a quotation mark is opened and never closed".into())));
            }
            if fields.iter().any(|field| !clean(field).is_empty()) {
                return Some(Ok((line, fields)));
            }
        }
    })
}

/// A field without its padding, or the quotation marks that padding hid from the reader.
fn clean(field: &str) -> &str {
    let field = field.trim();
    field.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).map_or(field, str::trim)
}

/// A value as a message shows it: cut short, and with control characters escaped.
pub fn quoted(value: &str) -> String {
    format!("{:?}", format!("{value:.80}"))
}

#[derive(Default)]
struct Header {
    line: u64,
    delimiter: u8,
    names: Vec<String>,
}

impl Header {
    /// The row and the delimiter that together give the most of the required columns.
    fn find(text: &str, columns: &Columns) -> Result<Self, LineError> {
        let candidates = b",;\t|".iter().flat_map(|&delimiter| {
            records(text, delimiter).take(HEADER_SEARCH_ROWS).flatten().map(move |(line, fields)| {
                let names = fields.iter().map(|name| clean(name).to_lowercase().replace([' ', '-'], "_"));
                Self { line, delimiter, names: names.collect() }
            })
        });
        let header = candidates.min_by_key(|header| header.missing(columns).len()).unwrap_or_default();
        let usual = |columns: &[&'static str]| {
            Vec::from_iter(columns.iter().filter_map(|it| it.split('|').next())).join(", ")
        };
        let missing = header.missing(columns);
        if !missing.is_empty() {
            let cause = format!(
                "the header lacks {}; expected CSV with the columns {}",
                usual(&missing),
                usual(columns.required)
            );
            return Err((header.line.max(1), cause));
        }
        let names = columns.required.iter().chain(columns.optional).flat_map(|column| column.split('|'));
        match names.clone().find(|name| header.count(name) > 1) {
            Some(column) => Err((header.line, format!("the header has {column} more than once; keep one"))),
            None => Ok(header),
        }
    }

    fn count(&self, column: &str) -> usize {
        self.names.iter().filter(|name| *name == column).count()
    }

    fn missing(&self, columns: &Columns) -> Vec<&'static str> {
        columns
            .required
            .iter()
            .copied()
            .filter(|column| column.split('|').all(|name| self.count(name) == 0))
            .collect()
    }
}

impl Row<'_> {
    /// Empty if the file has no such column, or the row ends before it.
    pub fn text(&self, column: &str) -> &str {
        self.index(column).and_then(|index| self.fields.get(index)).map_or("", clean)
    }

    /// Which of its names the file has for the column. Empty if none.
    pub fn name(&self, column: &str) -> &str {
        self.index(column).map_or("", |index| &self.header[index])
    }

    /// The message for a value that cannot be used.
    pub fn fault(&self, column: &str, advice: &str) -> String {
        let (name, number) = (self.name(column), self.index(column).map_or(0, |index| index + 1));
        format!("{name} is {}, in column {number}; {advice}", quoted(self.text(column)))
    }

    fn index(&self, column: &str) -> Option<usize> {
        column.split('|').find_map(|wanted| self.header.iter().position(|name| name == wanted))
    }

    /// A whole number up to a billion.
    pub fn number(&self, column: &str) -> Result<u64, String> {
        self.number_up_to(column, LARGEST_NUMBER)
    }

    /// A whole number up to `largest`.
    pub fn number_up_to(&self, column: &str, largest: u64) -> Result<u64, String> {
        let text = self.text(column);
        // Spreadsheets write 8 as 8.0 or 8,00, but 8.000 and 8,000 may each mean eight thousand.
        let whole = match text.split_once(['.', ',']) {
            Some((whole, "0" | "00")) => whole,
            _ => text,
        };
        whole.parse().ok().filter(|&number| number <= largest).ok_or_else(|| {
            self.fault(
                column,
                &format!(
                    "write a whole number from 0 to {largest}, with no unit, exponent or thousands separator"
                ),
            )
        })
    }
}
