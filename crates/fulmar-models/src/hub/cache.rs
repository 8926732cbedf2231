//! One repository in the hub cache.
//!
//! `blobs/ETAG` holds a whole, checked file; `snapshots/COMMIT/NAME` links to it; `refs/REVISION` holds a
//! commit. Everything appears by a rename or a link, so that a reader never sees part of a file.

use crate::error::{Error, Result};
use std::{
    fs, io,
    path::{Path, PathBuf},
};

pub(super) struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

pub(super) fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

impl Cache {
    pub fn new(root: &Path, repo: &str) -> Self {
        let name = format!("models--{}", repo.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    pub fn commit(&self, revision: &str) -> Option<String> {
        let saved = || fs::read_to_string(self.folder.join("refs").join(revision)).ok();
        let commit = if is_hex(revision, 40) { revision.into() } else { saved()?.trim().to_owned() };
        is_hex(&commit, 40).then_some(commit)
    }

    pub fn remember(&self, revision: &str, commit: &str) -> Result<()> {
        if self.commit(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        let path = self.folder.join("refs").join(revision);
        crate::replace_file(&path, commit.as_bytes()).map_err(|error| Error::write(&path, error))
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub fn blob(&self, etag: &str) -> PathBuf {
        self.folder.join("blobs").join(etag)
    }

    /// The file that any process locks while it downloads this blob.
    pub fn lock(&self, etag: &str) -> PathBuf {
        self.locks.join(format!("{etag}.lock"))
    }

    pub fn link(&self, commit: &str, name: &str, etag: &str) -> Result<()> {
        let path = self.snapshot(commit).join(name);
        let link = || {
            create_parent(&path)?;
            if path.is_symlink() && !path.exists() {
                fs::remove_file(&path)?;
            }
            #[cfg(unix)]
            let linked = {
                let up = "../".repeat(1 + name.split('/').count());
                std::os::unix::fs::symlink(format!("{up}blobs/{etag}"), &path)
            };
            #[cfg(not(unix))]
            let linked = fs::hard_link(self.blob(etag), &path);
            // On a file system without links, such as exFAT, the snapshot takes the file itself.
            linked.or_else(|_| if path.exists() { Ok(()) } else { fs::rename(self.blob(etag), &path) })
        };
        link().map_err(|error| Error::write(&path, error))
    }
}

pub(super) fn create_parent(path: &Path) -> io::Result<&Path> {
    let parent = path.parent().expect("cache paths lie inside the cache");
    fs::create_dir_all(parent).map(|()| parent)
}

/// The files that a snapshot has, named as the hub names them.
pub(super) fn list(folder: &Path) -> Vec<String> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let (name, path) = (entry.file_name().to_string_lossy().into_owned(), entry.path());
        if path.is_file() {
            files.push(name);
        } else if !path.is_symlink() {
            files.extend(list(&path).into_iter().map(|inner| format!("{name}/{inner}")));
        }
    }
    files
}
