//! The report's file formats.

use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::io::{ErrorKind, Write};
use std::path::Path;
use std::string::{String, ToString};
use std::{format, fs, io};

use super::{Report, json};

impl Report {
    /// Returns the whole report as JSON, with a `format_version`.
    pub fn to_json(&self) -> String {
        let indented = nojson::json(|f| {
            f.set_indent_size(2);
            f.set_spacing(true);
            f.value(json::serialize_report(self))
        });
        format!("{indented}\n")
    }

    /// Returns a self-contained page of less than 2 MB.
    pub fn to_html(&self) -> String {
        // Only `<` can end a script element, and in JSON it occurs only in strings.
        let data = json::serialize_report(self).to_string().replace('<', "\\u003c");
        include_str!("page.html").replace("REPORT_JSON", &data)
    }

    /// Writes a `.json`, `.html` or, with the `call-stacks` feature, pprof `.pb.gz` file.
    ///
    /// `{pid}` in `path` becomes the process ID. The file is replaced atomically, if its
    /// directory is writable.
    pub fn write(&self, path: impl AsRef<Path>) -> io::Result<()> {
        let with_pid = path
            .as_ref()
            .to_str()
            .map(|path| path.replace("{pid}", &std::process::id().to_string()));
        let path = with_pid.as_ref().map_or(path.as_ref(), Path::new);
        let result = match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
            Some("json") => replace_file(path, self.to_json().as_bytes()),
            Some("html" | "htm") => replace_file(path, self.to_html().as_bytes()),
            #[cfg(feature = "call-stacks")]
            Some("gz") => {
                super::pprof::encode_profile(self).and_then(|bytes| replace_file(path, &bytes))
            }
            _ => Err(io::Error::new(
                ErrorKind::InvalidInput,
                "the extension must be .json, .html or, with the call-stacks feature, .pb.gz",
            )),
        };
        result.map_err(|error| {
            io::Error::new(
                error.kind(),
                format!("cannot write the report to {}: {error}", path.display()),
            )
        })
    }
}

/// Renames a temporary file over `path`, so that neither a reader nor a crash sees a partial file.
fn replace_file(path: &Path, contents: &[u8]) -> io::Result<()> {
    // It guards no data, so Relaxed suffices.
    static WRITE_COUNT: AtomicUsize = AtomicUsize::new(0);
    // A symbolic link stays a link. A dangling one, a pipe or a device is written directly.
    let path = &path.canonicalize().unwrap_or_else(|_| path.into());
    let existing = path.symlink_metadata().ok();
    if existing.as_ref().is_some_and(|file| !file.is_file() || file.permissions().readonly()) {
        return fs::write(path, contents);
    }
    // The time separates containers that share a directory and a process ID.
    let nanos = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().subsec_nanos();
    let (pid, number) = (std::process::id(), WRITE_COUNT.fetch_add(1, Relaxed));
    let temporary_path = path.with_file_name(format!(".tensor-pool-{pid}-{number}-{nanos}.tmp"));
    let result = fs::File::create_new(&temporary_path).and_then(|mut file| {
        // Some file systems have no permissions.
        let _ = existing.map(|existing| file.set_permissions(existing.permissions()));
        let result = file.write_all(contents).and_then(|()| fs::rename(&temporary_path, path));
        result.inspect_err(|_| drop(fs::remove_file(&temporary_path)))
    });
    match result.as_ref().map_err(io::Error::kind) {
        // The file may be writable although its directory is not, or be a mount point.
        Err(
            ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem | ErrorKind::ResourceBusy,
        ) => fs::write(path, contents),
        _ => result,
    }
}
