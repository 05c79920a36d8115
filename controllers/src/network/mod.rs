//! The controllers of EndpointSlices, Endpoints and ServiceCIDRs.

pub mod endpoint_slice;
pub mod endpoints;
mod hints;
mod leftovers;
pub mod mirror;
mod objects;
mod pack;
pub mod service_cidr;
mod service_pods;
mod slices;
mod subsets;
#[cfg(test)]
mod tests;
mod write_history;

/// How many endpoints go into one EndpointSlice. The API server takes at most 1,000.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct SliceLimits {
    /// For a Service's pods.
    pub per_slice: u16,
    /// For each subset of a mirrored Endpoints object. The rest are not mirrored.
    pub per_mirrored_subset: u16,
}

impl Default for SliceLimits {
    fn default() -> Self {
        Self { per_slice: 100, per_mirrored_subset: 1000 }
    }
}
