<annotation>
<filename>7.png</filename>
<size><width>32</width><height>24</height></size>
<object><name>blue</name>
<bndbox><xmin>1</xmin><ymin>8</ymin><xmax>10</xmax><ymax>18</ymax></bndbox></object>
<object><name>red</name>
<bndbox><xmin>19</xmin><ymin>1</ymin><xmax>28</xmax><ymax>13</ymax></bndbox></object>
</annotation>
