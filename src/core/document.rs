//! TOML files with `--set` overrides, and errors that name the key, the line and what is allowed.

use std::fmt::{self, Display};
use std::io::Read;
use std::ops::{Range, RangeInclusive};
use std::path::Path;
use std::str::FromStr;

use serde::de::DeserializeOwned;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

const MAX_DOCUMENT_BYTES: u64 = 16 << 20;

/// Bad input, ready to show. A program that meets one exits with 2.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{place}: {message}")]
pub struct Error {
    /// The file and line, or the flag.
    pub place: String,
    pub message: String,
}

impl Error {
    pub fn new(place: impl Display, message: impl Display) -> Self {
        let (place, message) = (place.to_string(), message.to_string());
        Self { place, message }
    }

    pub fn at_line(file: &str, line: usize, message: impl Display) -> Self {
        Self::new(format_args!("{file}, line {line}"), message)
    }
}

/// A value that parsed but is not allowed. [`Document::explain`] finds its line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Invalid {
    /// As `--set` would spell it.
    pub key: String,
    pub message: String,
}

impl Invalid {
    pub fn new(key: impl Display, message: impl Display) -> Self {
        let (key, message) = (key.to_string(), message.to_string());
        Self { key, message }
    }

    /// Moves the key into `table`.
    pub fn under(self, table: &str) -> Self {
        Self::new(format_args!("{table}.{}", self.key), self.message)
    }
}

/// Returns `value` if it lies in `allowed`.
pub fn within<T: PartialOrd + Display>(
    key: &str,
    value: T,
    allowed: RangeInclusive<T>,
) -> Result<T, Invalid> {
    if allowed.contains(&value) {
        return Ok(value);
    }
    let (low, high) = allowed.into_inner();
    let message = format!("{value} is out of range; allowed: {low} to {high}");
    Err(Invalid::new(key, message))
}

/// Reads a UTF-8 file of at most `max_bytes`.
pub fn read_text(path: &Path, max_bytes: u64) -> Result<String, Error> {
    let mut text = String::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(max_bytes + 1).read_to_string(&mut text))
        .map_err(|error| Error::new(path.display(), error))?;
    if text.len() as u64 > max_bytes {
        let message = format!("the file is over the limit of {} MiB", max_bytes >> 20);
        return Err(Error::new(path.display(), message));
    }
    Ok(text)
}

/// One `KEY=VALUE` of the command line. A value that is not TOML is taken as a string.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Override {
    pub key: String,
    pub value: String,
}

impl FromStr for Override {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.split_once('=').map(|(k, v)| (k.trim(), v.trim())) {
            Some((key, value)) if !key.is_empty() && !value.is_empty() => {
                Ok(Self { key: key.into(), value: value.into() })
            }
            _ => Err("expected KEY=VALUE, such as fabric.pfc=false".into()),
        }
    }
}

impl Display for Override {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.key, self.value)
    }
}

/// The text of a TOML file and the overrides that apply to it.
#[derive(Clone, Debug)]
pub struct Document {
    name: String,
    text: String,
    overrides: Vec<Override>,
}

type Node<'a> = Spanned<DeValue<'a>>;

impl Document {
    pub fn new(name: impl Display, text: &str) -> Self {
        Self {
            name: name.to_string(),
            text: text.trim_start_matches('\u{feff}').into(),
            overrides: Vec::new(),
        }
    }

    pub fn read(path: &Path) -> Result<Self, Error> {
        let text = read_text(path, MAX_DOCUMENT_BYTES)?;
        Ok(Self::new(path.display(), &text))
    }

    /// Adds overrides. Of two for one key, the later holds.
    pub fn with(mut self, overrides: &[Override]) -> Self {
        self.overrides.extend_from_slice(overrides);
        self
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// The file as it was read, without the overrides.
    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn overrides(&self) -> &[Override] {
        &self.overrides
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, Error> {
        let root = self.tree()?;
        T::deserialize(toml::de::ValueDeserializer::from(root.clone())).map_err(|error| {
            let span = error.span().filter(|span| *span != root.span());
            let message = in_plain_words(error.message());
            match span.as_ref().and_then(|span| key_at(&root, span)) {
                Some(key) => self.error(span, format_args!("{key}: {message}")),
                None => self.error(span, message),
            }
        })
    }

    /// Places `invalid` at its key or, if the file leaves the key out, at its table.
    pub fn explain(&self, invalid: Invalid) -> Error {
        let span = self.tree().ok().and_then(|root| span_of(&root, &invalid.key));
        self.error(span, format_args!("{}: {}", invalid.key, invalid.message))
    }

    /// Overrides take the positions after the end of the text, so that one span locates either.
    fn override_span(&self, index: usize) -> Range<usize> {
        let start = self.text.len() + 1 + index;
        start..start + 1
    }

    fn tree(&self) -> Result<Node<'_>, Error> {
        let table = DeTable::parse(&self.text).map_err(|error| self.syntax_error(&error))?;
        let mut root = Spanned::new(0..0, DeValue::Table(table.into_inner()));
        for (index, setting) in self.overrides.iter().enumerate() {
            let span = self.override_span(index);
            let value = DeValue::parse(&setting.value).map_or_else(
                |_| DeValue::String(setting.value.as_str().into()),
                Spanned::into_inner,
            );
            assign(root.get_mut(), &setting.key, relocated(value, &span))
                .map_err(|message| self.error(Some(span), message))?;
        }
        Ok(root)
    }

    fn syntax_error(&self, error: &toml::de::Error) -> Error {
        let line =
            error.span().and_then(|span| self.text.lines().nth(self.line_of(span.start) - 1));
        let line = line.unwrap_or_default().trim().chars().take_while(|&c| c != '\r');
        let quoted: String = line.take(80).collect();
        let message = error.message();
        let hint = match quoted.split_once('=') {
            Some((_, value))
                if value.trim().starts_with(char::is_alphanumeric)
                    && message.contains("number") =>
            {
                "; a value with a unit goes in quotes"
            }
            _ => "",
        };
        self.error(error.span(), format_args!("`{quoted}`: {message}{hint}"))
    }

    fn line_of(&self, offset: usize) -> usize {
        1 + self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
    }

    fn error(&self, span: Option<Range<usize>>, message: impl Display) -> Error {
        let Some(span) = span else {
            return Error::new(&self.name, message);
        };
        let index = span.start.checked_sub(self.override_span(0).start);
        match index.and_then(|index| self.overrides.get(index)) {
            Some(setting) => Error::new(format_args!("--set {setting}"), message),
            None => Error::at_line(&self.name, self.line_of(span.start), message),
        }
    }
}

/// Serde speaks of Rust's types.
fn in_plain_words(message: &str) -> String {
    const WORDS: [(&str, &str); 7] = [
        ("field `", "key `"),
        ("expected usize", "expected a whole number, 0 or more"),
        ("expected f64", "expected a number"),
        ("expected a boolean", "expected true or false"),
        ("expected struct Keys", "expected a table"),
        ("expected a sequence", "expected a list"),
        ("invalid type: map", "invalid type: table"),
    ];
    WORDS.iter().fold(message.into(), |text, (rust, plain)| text.replace(rust, plain))
}

fn relocated<'a>(value: DeValue<'a>, span: &Range<usize>) -> Node<'a> {
    let value = match value {
        DeValue::Array(items) => DeValue::Array(
            items.into_iter().map(|item| relocated(item.into_inner(), span)).collect(),
        ),
        DeValue::Table(table) => DeValue::Table(
            table
                .into_iter()
                .map(|(key, item)| {
                    (
                        Spanned::new(span.clone(), key.into_inner()),
                        relocated(item.into_inner(), span),
                    )
                })
                .collect(),
        ),
        scalar => scalar,
    };
    Spanned::new(span.clone(), value)
}

/// A table in an array goes by its `name`, or else by its position.
fn label(index: usize, item: &Node<'_>) -> String {
    let name = item.get_ref().get("name").and_then(|name| name.get_ref().as_str());
    name.map_or_else(|| index.to_string(), String::from)
}

/// The item that `key` starts with, and the rest of the key. A name may hold dots.
fn select<'k>(items: &[Node<'_>], key: &'k str) -> Option<(usize, &'k str)> {
    let rest_after = |label: String| match key.strip_prefix(&label)? {
        "" => Some(""),
        rest => rest.strip_prefix('.'),
    };
    let by_name =
        items.iter().enumerate().filter_map(|(i, item)| Some((i, rest_after(label(i, item))?)));
    by_name
        .min_by_key(|(_, rest)| rest.len())
        .or_else(|| (0..items.len()).find_map(|i| Some((i, rest_after(i.to_string())?))))
}

fn assign<'a>(parent: &mut DeValue<'a>, key: &'a str, value: Node<'a>) -> Result<(), String> {
    const MAX_DEPTH: usize = 16;
    if key.matches('.').count() > MAX_DEPTH {
        return Err(format!("a key has at most {MAX_DEPTH} dots"));
    }
    let (child, rest) = match parent {
        DeValue::Table(table) => {
            let (head, rest) = key.split_once('.').unwrap_or((key, ""));
            let empty = Spanned::new(value.span(), DeValue::Table(DeTable::new()));
            (table.entry(Spanned::new(value.span(), head.into())).or_insert(empty), rest)
        }
        DeValue::Array(items) => {
            let (index, rest) = select(items, key).ok_or_else(|| {
                let names: Vec<_> =
                    items.iter().enumerate().map(|(i, item)| label(i, item)).collect();
                format!("`{key}` must start with one of: {}", names.join(", "))
            })?;
            (&mut items.as_mut()[index], rest)
        }
        other => return Err(format!("a {} has no key `{key}`", other.type_str())),
    };
    if rest.is_empty() {
        *child = value;
        return Ok(());
    }
    assign(child.get_mut(), rest, value)
}

/// The span of `key`, or of the nearest table around it.
fn span_of(parent: &Node<'_>, key: &str) -> Option<Range<usize>> {
    let (child, rest) = match parent.get_ref() {
        DeValue::Array(items) => select(items, key).map(|(index, rest)| (&items[index], rest))?,
        table => {
            let (head, rest) = key.split_once('.').unwrap_or((key, ""));
            (table.get(head)?, rest)
        }
    };
    span_of(child, rest).or(Some(child.span()))
}

/// The deepest key whose name or value has exactly this span.
fn key_at(parent: &Node<'_>, span: &Range<usize>) -> Option<String> {
    let within = |name: String, child: &Node<'_>, own: bool| match key_at(child, span) {
        Some(rest) if !rest.is_empty() => Some(format!("{name}.{rest}")),
        Some(_) => Some(name),
        None => (own || child.span() == *span).then_some(name),
    };
    match parent.get_ref() {
        DeValue::Table(table) => table
            .iter()
            .find_map(|(key, child)| within(key.get_ref().to_string(), child, key.span() == *span)),
        DeValue::Array(items) => items.iter().enumerate().find_map(|(index, item)| {
            let name = if item.get_ref().is_table() { label(index, item) } else { String::new() };
            within(name, item, false)
        }),
        _ => None,
    }
}
