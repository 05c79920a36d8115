//! Controllers keep their time while a replica is killed and restarted again and again.
