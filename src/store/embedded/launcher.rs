//! Runs Postgres's programs on the cluster's folder, without root's rights.

use std::{
    fs::File,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
    sync::Arc,
};

use nix::unistd::{Uid, User};
use tokio::process::Command;

use crate::domain::{Code, Error, Result, ensure};

/// Hands the open folder, which arrives as standard input, to the program as descriptor 9.
const PASS_FOLDER: &str = r#"exec 9<&0 </dev/null; exec "$@""#;

/// Linux can name an open folder by its descriptor. That path needs no right to enter the folders
/// above, such as root's home, and is short enough for a socket however deep the folder lies.
const BY_DESCRIPTOR: bool = cfg!(target_os = "linux");

#[derive(Clone)]
pub struct Launcher {
    binaries: PathBuf,
    pub folder: PathBuf,
    pub handle: Arc<File>,
    /// Who runs Postgres when we are root, which it refuses to be.
    stand_in: Option<User>,
}

impl Launcher {
    pub fn new(binaries: PathBuf, folder: &Path) -> Result<Self> {
        ensure!(
            binaries.join("postgres").is_file(),
            InvalidSettings,
            "there is no program `postgres` in {}; check postgres_bin",
            binaries.display()
        );
        let stand_in = Uid::effective().is_root().then(|| stand_in(folder)).transpose()?;
        if let Some(user) = &stand_in {
            give_away(folder, user)?;
        }
        Ok(Self { binaries, folder: folder.canonicalize()?, handle: Arc::new(File::open(folder)?), stand_in })
    }

    /// The folder, as Postgres must name it.
    pub fn inner_folder(&self) -> PathBuf {
        if BY_DESCRIPTOR { "/proc/self/fd/9".into() } else { self.folder.clone() }
    }

    pub fn command(&self, program: &str) -> Result<Command> {
        let log = File::options().create(true).append(true).open(self.folder.join("log"))?;
        let mut command = Command::new("/bin/sh");
        command.args(["-c", PASS_FOLDER, program]).arg(self.binaries.join(program));
        // Our environment may hold keys. With its own process group, Ctrl-C leaves it to be stopped last.
        command.env_clear().env("PATH", "/usr/bin:/bin").env("LC_ALL", "C").current_dir("/").process_group(0);
        command.stdin(self.handle.try_clone()?).stdout(log.try_clone()?).stderr(log);
        if let Some(user) = &self.stand_in {
            command.uid(user.uid.as_raw()).gid(user.gid.as_raw());
        }
        Ok(command)
    }
}

/// An open folder, as we must name it to reach the socket.
pub fn socket_folder(folder: &Path, handle: &File) -> PathBuf {
    if BY_DESCRIPTOR { format!("/proc/self/fd/{}", handle.as_raw_fd()).into() } else { folder.into() }
}

fn stand_in(folder: &Path) -> Result<User> {
    let user = ["forebear", "nobody"].into_iter().find_map(|name| User::from_name(name).ok().flatten());
    user.ok_or_else(|| {
        Code::InvalidSettings.because(format!(
            "Postgres cannot run as root in {}; add a user named forebear, or pass --database-url",
            folder.display()
        ))
    })
}

/// Makes the user the owner of a tree, as after a backup was restored by root. Links are not followed.
fn give_away(path: &Path, user: &User) -> Result<()> {
    use std::os::unix::fs::MetadataExt;
    let metadata = path.symlink_metadata()?;
    if metadata.uid() == user.uid.as_raw() {
        return Ok(());
    }
    if metadata.is_dir() {
        path.read_dir()?.try_for_each(|entry| give_away(&entry?.path(), user))?;
    }
    std::os::unix::fs::lchown(path, Some(user.uid.as_raw()), Some(user.gid.as_raw())).map_err(Error::from)
}
