//! The address space of pods, and the search for a free block in it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

/// The ranges that nodes' pod ranges are cut from.
#[derive(Clone, Debug, PartialEq)]
pub struct PodRanges {
    pub(super) pools: Vec<Pool>,
    pub(super) services: Vec<IpNet>,
}

/// Why pod ranges cannot be cut as asked.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PodRangesError {
    /// There is no range, or there are two of one family.
    #[error("give one range, or one IPv4 and one IPv6 range")]
    Families,
    /// A node's range would be larger than the whole, or smaller than an address.
    #[error("{range} cannot be cut into blocks of /{mask}; the mask size must be from {} to {}", range.prefix_len(), range.max_prefix_len())]
    Mask {
        /// The cluster's range.
        range: IpNet,
        /// The prefix length of a node's.
        mask: u8,
    },
}

impl PodRanges {
    /// Each node gets a block of each of `ranges`, with the prefix length beside it, outside `services`.
    pub fn new(ranges: &[(IpNet, u8)], services: &[IpNet]) -> Result<Self, PodRangesError> {
        match ranges {
            [_] => {}
            [(a, _), (b, _)] if a.addr().is_ipv4() != b.addr().is_ipv4() => {}
            _ => return Err(PodRangesError::Families),
        }
        let pool = |&(range, mask): &(IpNet, u8)| {
            let fits = (range.prefix_len()..=range.max_prefix_len()).contains(&mask);
            fits.then(|| Pool { range: range.trunc(), mask }).ok_or(PodRangesError::Mask { range, mask })
        };
        Ok(Self { pools: ranges.iter().map(pool).collect::<Result<_, _>>()?, services: services.to_vec() })
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Pool {
    range: IpNet,
    mask: u8,
}

fn number(ip: IpAddr) -> u128 {
    match ip {
        IpAddr::V4(ip) => ip.to_bits().into(),
        IpAddr::V6(ip) => ip.to_bits(),
    }
}

impl Pool {
    /// A pool whose blocks are the single addresses of `range`.
    pub fn of_addresses(range: IpNet) -> Self {
        Self { range: range.trunc(), mask: range.max_prefix_len() }
    }

    pub fn overlaps(&self, other: &IpNet) -> bool {
        self.range.contains(other) || other.contains(&self.range)
    }

    /// The blocks that overlap none of `used`, starting after `last` and wrapping around. So a range that was just
    /// freed, and that routes may still point to, is reused as late as possible.
    pub fn free(&self, used: &[IpNet], last: Option<&IpNet>) -> impl Iterator<Item = IpNet> + use<> {
        let pool = *self;
        let mut taken: Vec<_> =
            used.iter().filter(|it| self.overlaps(it)).map(|it| self.blocks(it)).collect();
        taken.sort_unstable();
        let (first, end) = self.blocks(&self.range);
        let (mut gaps, mut next) = (Vec::new(), Some(first));
        for (from, to) in taken {
            gaps.extend(next.filter(|next| *next < from).map(|next| (next, from - 1)));
            next = next.and_then(|next| Some(next.max(to.checked_add(1)?)));
        }
        gaps.extend(next.map(|next| (next, end)));
        let start = last.and_then(|last| self.blocks(last).1.checked_add(1)).unwrap_or(first);
        let after = gaps.clone().into_iter().flat_map(move |(from, to)| from.max(start)..=to);
        let before = gaps.into_iter().flat_map(|(from, to)| from..=to).take_while(move |it| *it < start);
        after.chain(before).filter_map(move |index| pool.block(index))
    }

    fn host_bits(&self) -> u32 {
        (self.range.max_prefix_len() - self.mask).into()
    }

    /// The numbers of the first and the last block that `range` touches.
    fn blocks(&self, range: &IpNet) -> (u128, u128) {
        let block = |ip| number(ip).unbounded_shr(self.host_bits());
        (block(range.network()), block(range.broadcast()))
    }

    fn block(&self, index: u128) -> Option<IpNet> {
        let bits = index.unbounded_shl(self.host_bits());
        let ip: IpAddr = match self.range {
            IpNet::V4(_) => Ipv4Addr::from_bits(bits.try_into().ok()?).into(),
            IpNet::V6(_) => Ipv6Addr::from_bits(bits).into(),
        };
        IpNet::new(ip, self.mask).ok()
    }
}
