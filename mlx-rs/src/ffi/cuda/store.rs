//! Keeps compiled kernels on disk, where no other user can replace them.
//!
//! A file is named by the digest of all that its code depends on. It holds the digest of the code,
//! and then the code.

use std::env;
use std::fs::{self, DirBuilder};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::PathBuf;

use sha2::{Digest, Sha256};

use crate::atomic;
use crate::error::Result;

/// The number is the version of the files' layout.
const FOLDER: &str = "cuda-kernels-1";

/// Without a folder, each process compiles for itself.
pub(super) struct Store(Option<PathBuf>);

impl Store {
    /// It is beside the cache of MLX's build.
    pub fn of_user() -> Self {
        let path = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
        let caches = || path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        let root = path("MLX_RS_CACHE_DIR").or_else(|| Some(caches()?.join("mlx-rs")));
        root.map_or(Self(None), |root| Self::at(root.join(FOLDER)))
    }

    fn at(folder: PathBuf) -> Self {
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&folder);
        let is_private = made.and_then(|()| fs::symlink_metadata(&folder)).is_ok_and(|found| {
            found.uid() == rustix::process::geteuid().as_raw() && found.mode() & 0o077 == 0
        });
        Self(is_private.then_some(folder))
    }

    pub fn get_or_make(
        &self,
        key: &str,
        make: impl FnOnce() -> Result<Vec<u8>>,
    ) -> Result<Vec<u8>> {
        let Some(folder) = &self.0 else { return make() };
        let path = folder.join(format!("{:x}", Sha256::digest(key)));
        let stored = fs::read(&path).unwrap_or_default();
        // The driver trusts what it is given, so a damaged file is made again.
        match stored.split_at_checked(Sha256::output_size()) {
            Some((digest, code)) if *digest == *Sha256::digest(code) => Ok(code.to_vec()),
            _ => {
                let code = make()?;
                let contents = [&Sha256::digest(&code)[..], &code].concat();
                // A full or read-only disk only costs the next process its time.
                let _ = atomic::replace(&path, |file| Ok(file.write_all(&contents)?));
                Ok(code)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs::{self, Permissions};
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::{Result, Store};

    fn get(store: &Store, key: &str, made: &[u8]) -> Result<Vec<u8>> {
        store.get_or_make(key, || Ok(made.to_vec()))
    }

    #[test]
    fn code_is_made_once_for_each_key_and_again_if_its_file_is_damaged() -> Result<()> {
        let root = tempfile::tempdir()?;
        let store = || Store::at(root.path().join("new/kernels"));
        assert_eq!(get(&store(), "a", b"first")?, b"first");
        assert_eq!(get(&store(), "a", b"second")?, b"first");
        let file = fs::read_dir(root.path().join("new/kernels"))?.next().unwrap()?.path();
        assert_eq!(get(&store(), "b", b"third")?, b"third");
        for kept in [36, 5, 0] {
            fs::write(&file, &fs::read(&file)?[..kept])?;
            assert_eq!(get(&store(), "a", b"again")?, b"again");
            assert_eq!(get(&store(), "a", b"never")?, b"again");
        }
        Ok(())
    }

    #[test]
    fn a_folder_that_others_could_write_is_not_used() -> Result<()> {
        let root = tempfile::tempdir()?;
        let [folder, link] = ["kernels", "link"].map(|name| root.path().join(name));
        get(&Store::at(folder.clone()), "a", b"stored")?;
        symlink(&folder, &link)?;
        assert_eq!(get(&Store::at(link), "a", b"fresh")?, b"fresh");
        fs::set_permissions(&folder, Permissions::from_mode(0o770))?;
        assert_eq!(get(&Store::at(folder), "a", b"fresh")?, b"fresh");
        Ok(())
    }
}
