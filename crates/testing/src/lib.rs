//! A private softib fabric inside a Rust test, with no executable installed.
//!
//! ```
//! let fabric = softib_testing::PrivateFabric::start()?;
//! assert_eq!(fabric.devices()?[1].name(), "softib1");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]
#![warn(missing_docs)]

use std::fs::Permissions;
use std::io;
use std::ops::Deref;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::thread::{self, JoinHandle};

use softib_access::Fabric;
use softib_device::protocol::{self, Hold, Shutdown};
use softib_fabric::{Daemon, Options};
use softib_provider::soft::Connection;
use tempfile::TempDir;

/// The default fabric, served by a thread of this process until it is dropped. Any number can run
/// at once. It derefs to its [`Fabric`].
pub struct PrivateFabric {
    fabric: Fabric,
    control: Connection,
    daemon: Option<JoinHandle<softib_device::Result<()>>>,
    folder: TempDir,
}

impl PrivateFabric {
    /// Starts a fabric in a new temporary folder.
    pub fn start() -> io::Result<Self> {
        let folder = tempfile::Builder::new()
            .prefix("softib-")
            .permissions(Permissions::from_mode(0o700))
            .tempdir()?;
        let listener = protocol::listen(std::fs::File::open(&folder)?)?;
        let daemon = thread::Builder::new().name("softib".into()).spawn(move || {
            let mut daemon = Daemon::new(listener, Options::default())?;
            // However long the test takes to connect, the fabric is there.
            while daemon.run()? == softib_fabric::Ending::Idle {}
            Ok(())
        })?;
        let control = Connection::open(folder.path()).map_err(io::Error::other)?;
        control.call(&Hold { until_shutdown: true }).map_err(io::Error::other)?;
        Ok(Self {
            fabric: Fabric::in_folder(folder.path(), None),
            control,
            daemon: Some(daemon),
            folder,
        })
    }

    /// What another process passes to [`Fabric::in_folder`] in order to join this fabric.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }
}

impl Deref for PrivateFabric {
    type Target = Fabric;

    fn deref(&self) -> &Fabric {
        &self.fabric
    }
}

impl Drop for PrivateFabric {
    fn drop(&mut self) {
        let _ = self.control.call(&Shutdown {});
        self.daemon.take().map(JoinHandle::join);
    }
}

impl std::fmt::Debug for PrivateFabric {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("PrivateFabric").field(&self.folder()).finish()
    }
}
