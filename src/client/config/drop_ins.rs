//! The folder of files that add to the config, so that several tools can each manage their own.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use toml::{Table, Value};

use super::Config;
use rocecc_core::document::{Document, Error};

/// The drop-ins of `file`, in the order of their names.
pub(super) fn read(file: &Path) -> Result<Vec<Document>, Error> {
    let folder = file.with_added_extension("d");
    let listed: Result<Vec<PathBuf>, _> = std::fs::read_dir(&folder)
        .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths = match listed {
        Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
        listed => listed.map_err(|error| Error::new(folder.display(), error))?,
    };
    // Editors and Kubernetes keep their own files under names that start with a dot.
    paths.retain(|path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        name.ends_with(".toml") && !name.starts_with('.')
    });
    paths.sort();
    paths.iter().map(|path| Document::read(path)).collect()
}

/// A later value replaces an earlier one, except that tables merge and rules add up.
pub(super) fn merge(main: Document, drop_ins: &[Document]) -> Result<Config, Error> {
    if drop_ins.is_empty() {
        return Config::from_document(&main);
    }
    let mut merged = Table::new();
    for document in [&main].into_iter().chain(drop_ins) {
        // By itself first, so that an error names its file and line.
        Config::from_part(document)?;
        for (key, value) in document.parse::<Table>()? {
            match (merged.get_mut(&key), value) {
                (Some(Value::Table(old)), Value::Table(new)) => old.extend(new),
                (Some(Value::Array(old)), Value::Array(new)) if key == "policy" => old.extend(new),
                (_, value) => drop(merged.insert(key, value)),
            }
        }
    }
    Config::from_document(&Document::new("", &merged.to_string())).map_err(|error| {
        Error::new(format_args!("{} with its drop-ins", main.name()), error.message)
    })
}
