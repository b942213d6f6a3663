//! The folder or the bucket that holds a config's source data, template, tokenizer and prices.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use tailrace_aws::{Bucket, Head};
use tokio::runtime::Handle;

use super::{Settings, UNKNOWN_ACCOUNT};
use crate::Error;
use crate::files::{Node, TextFile};

pub(super) enum Place<'a> {
    Folder(PathBuf),
    Bucket(Box<Bucket>, &'a Handle),
}

impl<'a> Place<'a> {
    pub fn find(node: &Node<'_>, beside: &Path, settings: &Settings<'a>) -> Result<Self, Error> {
        let is_local = node.get("s3_or_local_file_system").text()?.is_some_and(|it| it.eq_ignore_ascii_case("local"));
        let (path, bucket) = (node.get("local_file_system_path"), node.get("read_bucket"));
        let folder = PathBuf::from(path.text()?.or_else(|| settings.placeholder("read_tmpdir")).unwrap_or_default());
        let found = [folder.clone(), beside.join(&folder)].into_iter().find(|folder| folder.is_dir());
        let found = found.or(Some(beside.to_owned()).filter(|beside| beside.join("source_data").is_dir()));
        let no_folder =
            format!("there is no folder {}; name the one that has the source data with --data", folder.display());
        // A bucket that the user has named wins over a folder that merely exists.
        let name = bucket.text()?.filter(|_| !is_local);
        match (
            settings.data,
            found.filter(|_| name.as_ref().is_none_or(|name| name.starts_with("sagemaker-fmbench-read-"))),
            name,
        ) {
            (Some(given), ..) => Ok(Self::Folder(given.to_owned())),
            (_, Some(found), _) => Ok(Self::Folder(found)),
            (_, _, None) => Err(path.error(format!("cannot be used: {no_folder}"))),
            (_, _, Some(mut name)) => {
                if name.ends_with(UNKNOWN_ACCOUNT) {
                    let account = settings.runtime.block_on(settings.aws.account());
                    name = name.replace(
                        UNKNOWN_ACCOUNT,
                        &account
                            .map_err(|error| bucket.error(format!("needs an account ({error}), and {no_folder}")))?,
                    );
                }
                Ok(Self::Bucket(Bucket::new(Arc::clone(&settings.aws), &name)?.into(), settings.runtime))
            }
        }
    }

    pub fn name(&self, relative: &str) -> String {
        match self {
            Self::Folder(folder) => folder.join(relative).to_string_lossy().into_owned(),
            Self::Bucket(bucket, _) => format!("s3://{}/{relative}", bucket.name()),
        }
    }

    /// `None` if the file is not there.
    pub fn open(&self, relative: &str) -> Result<Option<TextFile>, Error> {
        let name = self.name(relative);
        let Self::Bucket(bucket, runtime) = self else {
            let path = Path::new(&name);
            return path.is_file().then(|| TextFile::open(path)).transpose();
        };
        match runtime.block_on(bucket.head(relative))? {
            Head::Found(object) if object.size > 0 => {
                TextFile::check_size(&name, object.size)?;
                let bytes = runtime.block_on(bucket.read(&object, 0..object.size))?;
                TextFile::copy_of(&name, &bytes[..]).map(Some)
            }
            _ => Ok(None),
        }
    }
}
