# For `shoal run --cloud-provider=static --cloud-config=machines.yaml`.
machines:
  - name: metal-1
    providerID: static://rack-a/1
    zone: rack-a
    region: basement
    instanceType: r640
    addresses:
      - {type: InternalIP, address: 192.0.2.11}
      - {type: InternalIP, address: "2001:db8::11"}
  - name: metal-2
    providerID: static://rack-a/2
    state: removed
pools:
  - name: public
    addresses:
      - 198.51.100.10-198.51.100.13
      - 2001:db8:1::/112
# Optional: this marker shows that the file is all there.
...
