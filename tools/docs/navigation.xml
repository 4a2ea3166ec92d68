<!-- Replaces this element of Doxygen's default layout. -->
<navindex>
  <tab type="mainpage" visible="yes" title="Overview"/>
  <tab type="topics" visible="yes" title="C reference" intro="The names of muon.h, by handle."/>
  <tab type="user" url="@ref muon.h" title="Rules of the C API"/>
  <tab type="pages" visible="yes" title="Manual" intro="One topic a page."/>
  <tab type="classlist" visible="yes" title="Structs" intro=""/>
  <tab type="globals" visible="yes" title="Index" intro=""/>
  <tab type="examples" visible="yes" title="Sources" intro="The files that the manual links to."/>
</navindex>
