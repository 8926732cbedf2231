//! The tuning profile: one file for each device.

use fulmar_core::{Device, probe::Choices, random::mix};
use fulmar_models::replace_file;
use serde::{Deserialize, Serialize};
use std::{
    fs, io,
    path::{Path, PathBuf},
};

const VERSION: u64 = 1;

pub struct Store {
    pub path: PathBuf,
    key: Key,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Key {
    device: String,
    kernels: String,
    driver: String,
    kernel_version: String,
}

#[derive(Serialize, Deserialize)]
struct Profile {
    version: u64,
    #[serde(flatten)]
    key: Key,
    sites: Choices,
    /// Changed values have not been checked against the reference, so they must not be used.
    checksum: String,
}

/// The same in every build.
fn digest(text: &str) -> String {
    format!("{:016x}", text.bytes().fold(0, |sum, byte| mix(sum ^ u64::from(byte))))
}

fn checksum(sites: &Choices) -> String {
    digest(&serde_json::to_string(sites).expect("its keys are text"))
}

impl Store {
    /// `None` if the device has nothing to tune.
    pub fn new(folder: &Path, device: &dyn Device) -> Option<Self> {
        let (info, versions) = (device.info(), device.versions()?);
        let name = format!("{}-{}.json", info.backend, digest(&format!("{info} {}", info.kernels)));
        let (driver, kernel_version) = (versions.driver, versions.kernels);
        let key = Key { device: info.to_string(), kernels: info.kernels, driver, kernel_version };
        Some(Self { path: folder.join(name), key })
    }

    /// No choices if there is no file. An error is a note that says why the file is ignored.
    pub fn read(&self) -> Result<Choices, String> {
        let outcome = match fs::read(&self.path) {
            Ok(bytes) => self.parse(bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&bytes)),
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
                Ok(Choices::new())
            }
            Err(_) => Err("cannot be read"),
        };
        outcome.map_err(|fault| {
            format!("ignoring {}, which {fault}; run `fulmar tune` again, or delete it", self.path.display())
        })
    }

    fn parse(&self, bytes: &[u8]) -> Result<Choices, &'static str> {
        const DAMAGED: &str = "is damaged";
        let json: serde_json::Value = serde_json::from_slice(bytes).map_err(|_| DAMAGED)?;
        if json["version"].as_u64().ok_or(DAMAGED)? != VERSION {
            return Err("has another version's format");
        }
        match Profile::deserialize(json).map_err(|_| DAMAGED)? {
            profile if profile.checksum != checksum(&profile.sites) => Err(DAMAGED),
            profile if profile.key == self.key => Ok(profile.sites),
            profile if profile.key.driver != self.key.driver => Err("was made with another driver"),
            _ => Err("was made for other kernels"),
        }
    }

    /// Changes the saved choices, or none if they are unusable. A reader sees the old file or the new.
    pub fn update(&self, change: impl FnOnce(&mut Choices)) -> Result<(), String> {
        let mut sites = self.read().unwrap_or_default();
        change(&mut sites);
        let profile = Profile { version: VERSION, key: self.key.clone(), checksum: checksum(&sites), sites };
        let write = || replace_file(&self.path, (serde_json::to_string_pretty(&profile)? + "\n").as_bytes());
        write().map_err(|error| {
            format!("cannot write {} ({error}); set FULMAR_CACHE to a writable folder", self.path.display())
        })
    }
}
