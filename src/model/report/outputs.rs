//! Checks the files that results will go to, before hours are spent on them.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use crate::scenario::Error;

/// Refuses an output, given with its flag, that cannot be written or would replace an input or
/// another output. What the files hold is left as it is.
pub fn check_outputs(outputs: &[(&str, Option<&Path>)], inputs: &[PathBuf]) -> Result<(), Error> {
    let real_inputs = inputs.iter().filter_map(|path| path.canonicalize().ok());
    let mut taken: Vec<_> =
        real_inputs.map(|path| (path, "is an input of this run".into())).collect();
    for (flag, path) in outputs.iter().filter_map(|&(flag, path)| Some((flag, path?))) {
        let refuse = |problem: &str| Err(Error::new(flag, format!("{} {problem}", path.display())));
        if path.is_dir() {
            return refuse("is a folder");
        }
        // Nothing is lost in a pipe or a terminal, and opening one is not harmless.
        if path.exists() && !path.is_file() {
            continue;
        }
        let real = match writable_path(path) {
            Ok(real) => real,
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return refuse("is in a folder that does not exist");
            }
            Err(error) => return refuse(&format!("cannot be written: {error}")),
        };
        if let Some((_, use_of_it)) = taken.iter().find(|(other, _): &&(_, String)| *other == real)
        {
            return refuse(use_of_it);
        }
        taken.push((real, format!("is also given to {flag}; each needs a file of its own")));
    }
    Ok(())
}

/// Where `path` leads, through any links.
fn writable_path(path: &Path) -> io::Result<PathBuf> {
    let is_new = !path.exists();
    File::options().append(true).create(true).open(path)?;
    let real = path.canonicalize()?;
    if is_new {
        fs::remove_file(&real)?;
    }
    Ok(real)
}
