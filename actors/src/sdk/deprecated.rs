//! The former names of the types in this module.

use super::{CacheReader, Declarations, FencingToken, ReconcilerTest};

/// The former name of [`FencingToken`].
#[deprecated(note = "use `FencingToken`")]
pub type Fence = FencingToken;

/// The former name of [`ReconcilerTest`].
#[deprecated(note = "use `ReconcilerTest`")]
pub type Trial<R> = ReconcilerTest<R>;

/// The former name of [`Declarations`].
#[deprecated(note = "use `Declarations`")]
pub type Uses<K> = Declarations<K>;

/// The former name of [`CacheReader`].
#[deprecated(note = "use `CacheReader`")]
pub type View = CacheReader;
