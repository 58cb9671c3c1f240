//! Finding and opening adapters, and protection domains.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use softib_provider::soft::Soft;
use softib_provider::{Context, DeviceInfo, Provider};

use crate::{Error, Result};

/// A network, and this host's adapters on it.
#[derive(Clone)]
pub struct Fabric(Arc<dyn Provider>);

impl Fabric {
    /// Under `softib run`, the fabric that it chose. Otherwise the default one of `softib up`.
    pub fn current() -> Self {
        Self(Arc::new(Soft::from_environment()))
    }

    /// The softib fabric that runs in `folder`.
    pub fn in_folder(folder: impl Into<PathBuf>) -> Self {
        Self(Arc::new(Soft::new(folder.into(), false)))
    }

    /// The adapters that can be opened.
    pub fn devices(&self) -> Result<Vec<Device>> {
        let device =
            |info: DeviceInfo| Device { fabric: self.clone(), name: info.name.to_string(), info };
        Ok(self.0.devices().map_err(Error::new)?.into_iter().map(device).collect())
    }
}

/// An adapter that is not open.
#[derive(Clone)]
pub struct Device {
    fabric: Fabric,
    name: String,
    info: DeviceInfo,
}

impl Device {
    /// Such as `softib0`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The node GUID.
    pub fn guid(&self) -> u64 {
        self.info.guid.0
    }

    /// Opens the adapter. Each call gives a separate set of resources.
    pub fn open(&self) -> Result<Adapter> {
        Ok(Adapter(Arc::new(OpenContext(self.fabric.0.open(&self.info).map_err(Error::new)?))))
    }
}

struct OpenContext(Arc<dyn Context>);

impl Drop for OpenContext {
    fn drop(&mut self) {
        let _ = self.0.close();
    }
}

/// An open adapter. It closes when the last clone, and the last object made from one, is dropped.
#[derive(Clone)]
pub struct Adapter(Arc<OpenContext>);

impl Adapter {
    pub(crate) fn context(&self) -> &Arc<dyn Context> {
        &self.0.0
    }

    /// Creates a protection domain.
    #[doc(alias = "ib_alloc_pd", alias = "ibv_alloc_pd")]
    pub fn create_domain(&self) -> Result<Domain> {
        let inner = self.context().clone().create_domain().map_err(Error::new)?;
        Ok(Domain(Arc::new(OwnedDomain { inner, adapter: self.clone() })))
    }
}

struct OwnedDomain {
    inner: Arc<dyn softib_provider::Domain>,
    adapter: Adapter,
}

impl Drop for OwnedDomain {
    fn drop(&mut self) {
        let _ = self.inner.destroy();
    }
}

/// A protection domain: a queue pair reaches only the memory that is in its own.
#[derive(Clone)]
pub struct Domain(Arc<OwnedDomain>);

impl Domain {
    pub(crate) fn inner(&self) -> &dyn softib_provider::Domain {
        &*self.0.inner
    }

    pub(crate) fn adapter(&self) -> &Adapter {
        &self.0.adapter
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for Fabric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fabric").finish_non_exhaustive()
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.name).finish()
    }
}

impl fmt::Debug for Adapter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Adapter").field(&self.context().info().name.to_string()).finish()
    }
}

impl fmt::Debug for Domain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Domain").field(&self.inner().handle()).finish()
    }
}
