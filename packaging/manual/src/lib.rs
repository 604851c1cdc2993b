//! `PROGRAM --write-manual FOLDER` writes that program's man pages and shell completions, so that
//! they cannot fall behind its flags.

use clap::{Command, CommandFactory};
use clap_complete::Shell;
use std::path::Path;
use std::{env, fs, io, process};

/// Call this before parsing. If the command line asks for the manual, it writes it and exits.
pub fn write_if_asked<Flags: CommandFactory>() {
    if let [flag, folder] = &env::args_os().skip(1).collect::<Vec<_>>()[..]
        && flag == "--write-manual"
    {
        if let Err(error) = write(Flags::command(), Path::new(folder)) {
            eprintln!("cannot write the manual to {}: {error}", folder.display());
            process::exit(1);
        }
        process::exit(0);
    }
}

/// Lays the files out as under `/usr/share`.
fn write(mut command: Command, share: &Path) -> io::Result<()> {
    let folder = |name: &str| fs::create_dir_all(share.join(name)).map(|()| share.join(name));
    clap_mangen::generate_to(command.clone(), folder("man/man1")?)?;
    let name = command.get_name().to_owned();
    for (shell, file) in [
        (Shell::Bash, folder("bash-completion/completions")?.join(&name)),
        (Shell::Zsh, folder("zsh/vendor-completions")?.join(format!("_{name}"))),
        (Shell::Fish, folder("fish/vendor_completions.d")?.join(format!("{name}.fish"))),
    ] {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut command, &name, &mut script);
        fs::write(file, script)?;
    }
    Ok(())
}
