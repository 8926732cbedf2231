//! Opening and replacing files.

use crate::error::{Error, ErrorKind, Result};
use fulmar_core::Bytes;
use memmap2::Mmap;
use std::{
    fs::{self, File},
    io::Write,
    path::Path,
};

/// Maps a whole file into memory.
pub(crate) fn map(path: &Path) -> Result<Bytes> {
    let failed = |error| Error::read(path, error);
    // Asked before opening, because opening a pipe waits for a writer.
    if !fs::metadata(path).map_err(failed)?.is_file() {
        let cause = format!("{} is not a regular file", path.display());
        return Err(Error::new(ErrorKind::Io, cause, "save the model to disk first"));
    }
    let file = File::open(path).map_err(failed)?;
    // SAFETY: the mapping is read-only. As with every loader that maps weights, the file must not be
    // changed in place while it is in use; the hub cache and `convert` only ever rename whole files.
    let bytes = Bytes::mapped(unsafe { Mmap::map(&file) }.map_err(failed)?);
    if bytes.starts_with(b"version https://git-lfs") {
        let cause = format!("{} is a Git LFS pointer, not the file itself", path.display());
        return Err(Error::new(ErrorKind::Damaged, cause, "run `git lfs pull` in that repository"));
    }
    Ok(bytes)
}

/// Whether a name from a stranger stays inside the folder that it is joined to, on any system.
pub(crate) fn is_contained(name: &str) -> bool {
    name.split('/').all(|part| !matches!(part, "" | "." | ".."))
        && !name.contains(|c: char| c.is_control() || matches!(c, '\\' | ':'))
}

/// A file that vanishes unless it is given a name, and then has a new file's usual permissions.
pub(crate) fn temporary_in(folder: &Path) -> std::io::Result<tempfile::NamedTempFile> {
    let mut builder = tempfile::Builder::new();
    #[cfg(unix)]
    builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
    builder.prefix(".fulmar-").suffix(".partial").tempfile_in(folder)
}

/// Writes a file, and any folders above it. A reader sees the old contents or the new.
pub fn replace_file(path: &Path, contents: &[u8]) -> std::io::Result<()> {
    let folder = path.parent().unwrap_or(Path::new("."));
    fs::create_dir_all(folder)?;
    let mut file = temporary_in(folder)?;
    file.write_all(contents)?;
    file.as_file().sync_all()?;
    Ok(file.persist(path).map(drop)?)
}
